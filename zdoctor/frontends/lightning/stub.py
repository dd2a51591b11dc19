"""The stub for Lightning's Trainer and LightningModule."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.lightning import hyperparameters, strategy
from zdoctor.frontends.lightning.clipping import ClipCall
from zdoctor.frontends.lightning.fit import Fit
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import accumulation
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, first_set
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    UnknownNode,
    is_none,
    one_or_many,
    text_of,
    unseen_slots,
)


class LightningStub(PackageStub):
    """Creates a Setup for each `trainer.fit(...)`, and records Lightning calls as actions."""

    def __init__(self, program: Program, loop: LoopStub) -> None:
        self._program, self._interpreter, self._loop = program, program.interpreter, loop
        # Each Trainer with its setups, or None while it has not been used.
        self._trainers: dict[Instance, list[Setup] | None] = {}
        self._clips: list[ClipCall] = []
        self._configs: dict[Map, Instance] = {}
        # While a `fit` is interpreted: its setup, and the `save_checkpoint` calls in its hooks.
        self._running: Setup | None = None
        self._saves_in_hooks: list[Arguments] = []
        # LightningCLI saves a module's config as its hyperparameters, never the live objects.
        self.hparams_come_from_config = False

    def finish(self) -> None:
        """Describe each Trainer that was never used, assuming that unseen code calls its `fit`."""
        for trainer, setups in list(self._trainers.items()):
            if setups is None:
                needs = f"the module for the Trainer at {trainer.at}, whose fit call was not found"
                self.fit(trainer, Arguments(trainer.at, [UnknownNode(trainer.at, needs)]))

    def fit(self, trainer: Instance, arguments: Arguments, trains: bool = True) -> Setup:
        """Create and return the Setup of one run. `trains` is False for an evaluation."""
        setup = self._running = self._program.new_setup("lightning", trainer.at)
        setup.trains, self._saves_in_hooks = trains, []
        self._trainers[trainer] = [*(self._trainers.get(trainer) or []), setup]
        try:
            Fit(self._program, self._loop, trainer, arguments, self._clips, setup).describe()
        finally:
            self._running = None
        chosen = trainer.node("strategy")
        config = chosen.node("config") if isinstance(chosen, Instance) else None
        if (
            isinstance(chosen, Instance)
            and isinstance(config, Map)
            and config is chosen.arguments.node("config")
        ):
            # Lightning writes gradient_accumulation_steps into the caller's dictionary.
            first = self._configs.setdefault(config, chosen)
            if first is not chosen and trains and not self._interpreter.context.guards:
                setup.accumulation_in_config = first_set(
                    setup.accumulation_in_config, Known("reused", chosen.at, first.at)
                )
        for save in self._saves_in_hooks:
            _record_checkpoint(setup, save)
        return setup

    def evaluate(self, trainer: Instance, name: str, arguments: Arguments) -> Setup:
        """Record a `validate`, `test` or `predict` call, and return the Trainer's latest Setup."""
        setups = self._trainers.get(trainer) or [self.fit(trainer, arguments, trains=False)]
        path = arguments.node("ckpt_path", 2)
        loads = not is_none(path) or is_none(arguments.node("model", 0))
        is_strict = is_none(arguments.node("weights_only"))
        self._program.record(
            "evaluate", name, arguments.at, setups[-1:], loads=loads, is_strict=is_strict
        )
        self._program.record("collective", name, arguments.at, setups[-1:])
        return setups[-1]

    def skip_implicit_fit(self, trainer: Instance) -> None:
        """Keep `finish` from assuming a `fit` for this Trainer."""
        self._trainers[trainer] = self._trainers.get(trainer) or []

    def constructed(self, instance: Instance) -> None:
        if is_a(instance, "DeepSpeedStrategy"):
            strategy.configure_deepspeed(instance, self._program)
        elif is_a(instance, "Trainer"):
            self._trainers[instance] = None
            strategy.choose(instance, self._program)
            listed = instance.arguments.node("callbacks")
            more = listed.node(MORE) if isinstance(listed, Seq) else None
            callbacks = Seq(listed.at if listed else instance.at, one_or_many(listed), more=more)
            instance.slots["callbacks"] = Entry(instance.at, callbacks)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if name == "world_size" and self._running and is_a(owner, "Trainer"):
            size = self._running.data_parallel_size
            return Scalar(size.value, at) if isinstance(size, Known) else None
        if name == "accumulate_grad_batches" and self._running and is_a(owner, "Trainer"):
            return accumulation.steps_of(self._running, at)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if is_a(owner, "Trainer"):
            return self._trainer_method(owner, name, arguments)
        if not (isinstance(owner, Instance) and lightning_class(owner)):
            return None
        at, running = arguments.at, [self._running] if self._running else []
        if name == "state_dict" and not self._loop.wrap_of(owner):
            # Lightning's base classes return picklable state, to which a subclass may add.
            return Map(at, unseen_slots(UnknownNode(at)))
        if name == "save_hyperparameters":
            hyperparameters.save(owner, arguments, self._interpreter, self.hparams_come_from_config)
        elif name in ("clip_gradients", "configure_gradient_clipping") and not is_a(
            owner, "Fabric"
        ):
            self._clips.append(ClipCall(arguments, self._interpreter.heap.depth))
        elif name in ("log", "log_dict") and is_a(owner, "LightningModule"):
            self._log(name, arguments, running)
        elif name == "manual_backward":
            self._loop.backward("manual", arguments.node("loss", 0) or UnknownNode(at), at, running)
        elif name in ("toggle_optimizer", "toggled_optimizer"):
            self._program.record("call", "toggle_optimizer", at, running)
        else:
            return None
        return UnknownNode(at)

    def _log(self, name: str, arguments: Arguments, setups: list[Setup]) -> None:
        syncs = truth(arguments.node("sync_dist") or Scalar(False))
        if not is_none(arguments.node("rank_zero_only")):
            return
        if syncs:
            self._program.record("collective", f"{name}(sync_dist=True)", arguments.at, setups)
        elif syncs is False and (metric := text_of(arguments.node("name", 0))):
            # A torchmetrics object syncs itself. A value computed from the batch is not one.
            is_plain = bool(getattr(arguments.node("value", 1), "taints", set()) & {"batch"})
            self._program.record(
                "call", "log", arguments.at, setups, metric=metric, is_plain=is_plain
            )

    def _trainer_method(self, trainer: Instance, name: str, arguments: Arguments) -> Node | None:
        at, setups = arguments.at, self._trainers.get(trainer) or []
        if name == "save_checkpoint":
            path = read.data(arguments.node("filepath", 0) or Scalar(None))
            self._program.record(
                "joint-save", name, at, setups[-1:], path=path if isinstance(path, str) else None
            )
            self._saves_in_hooks.append(arguments)
            for setup in () if self._running else setups:
                _record_checkpoint(setup, arguments)
        elif name == "fit" and not self._running:
            self._program.record("collective", name, at, [self.fit(trainer, arguments)])
        elif name in ("validate", "test", "predict") and not self._running:
            self.evaluate(trainer, name, arguments)
        return UnknownNode(at)


def _record_checkpoint(setup: Setup, arguments: Arguments) -> None:
    """Update `setup.checkpoints` for an explicit `trainer.save_checkpoint(...)`."""
    if not (isinstance(setup.checkpoints, Known) and setup.checkpoints.value == "full"):
        is_full = truth(arguments.node("weights_only", 1) or Scalar(False)) is False
        setup.checkpoints = Known("full" if is_full else "weights", arguments.at)
