"""Describes one `trainer.fit(...)` by interpreting the user's hooks in Lightning's order."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.lightning import checkpoints, devices, hyperparameters, strategy
from zdoctor.frontends.lightning.arguments import ASSUMED_CLASS, check_arguments
from zdoctor.frontends.lightning.clipping import ClipCall, manual_optimization_at, read_clipping
from zdoctor.frontends.lightning.hooks import Hooks, user_methods
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.lightning.optimization import read_optimizers
from zdoctor.frontends.lightning.pickling import unpicklables
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import data
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.interpreter.python.objects import Arguments, Instance
from zdoctor.interpreter.python.operators import unknown
from zdoctor.model.setup import NamedLocation, Setup
from zdoctor.model.values import Absent, Known, Unknown, or_default
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    UnknownNode,
    is_none,
    may_be_unset,
    one_or_many,
    text_of,
)

# The callback hooks that always run between `setup` and the first checkpoint.
_CALLBACK_HOOKS = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
)


class Fit:
    """One call of `fit`, `validate`, `test` or `predict`. `describe` fills in its Setup."""

    def __init__(
        self,
        program: Program,
        loop: LoopStub,
        trainer: Instance,
        call: Arguments,
        clips: list[ClipCall],
        setup: Setup,
    ) -> None:
        self._program, self._interpreter, self._loop, self._clips = (
            program,
            program.interpreter,
            loop,
            clips,
        )
        self._trainer, self._call, self._setup = trainer, call, setup
        self._model = call.node("model", 0) or UnknownNode(call.at)
        self._data = call.node("datamodule", 3)
        if self._data is None or is_none(self._data) or isinstance(self._data, UnknownNode):
            self._data = call.node("train_dataloaders", 1) or self._data
        self._hooks = Hooks(program, loop, self._model, setup)

    def describe(self) -> None:
        setup, model, trainer = self._setup, self._model, self._trainer
        devices.read_devices(trainer, self._program, setup)
        check_arguments(trainer, setup, self._program.workspace)
        setup.asked_accumulation = setup.arguments.integer("accumulate_grad_batches")
        setup.hooks = {name: hook.at for name, hook in user_methods(model).items()}
        if (
            isinstance(setup.spawns, Known)
            and setup.spawns.value
            and self._program.entry.endswith(".py")
            and self._interpreter.context.runs_on_import
        ):
            setup.traits["unguarded-main"] = Known(True, self._call.at)

        # Hooks mutate the objects. Undo that afterwards, so that a later `fit` starts fresh.
        with self._interpreter.heap.speculate():
            callbacks = self._callbacks()
            weights_only = self._call.node("weights_only")
            self._program.attach_object_specs(setup, trainer, callbacks, weights_only)
            self._read_sent_to_ranks(callbacks)
            self._run_setup_hooks(callbacks)
            self._loop.wrap(setup, model, model, self._call.at)
            devices.read_fsdp(trainer, model, setup)
            config = None
            if not isinstance(setup.engine, Known) or setup.engine.value == "deepspeed":
                config = strategy.read_deepspeed(trainer, self._program, setup)
            if setup.trains:
                self._read_training(config, callbacks)

    def _read_training(self, config: Node | None, callbacks: list[Node]) -> None:
        setup, model, interpreter = self._setup, self._model, self._interpreter
        read_optimizers(self._hook("configure_optimizers") or self._missing_hook_result(), setup)
        self._read_batch(config)
        read_clipping(self._trainer, model, interpreter, self._clips, setup)
        if manual := manual_optimization_at(model, interpreter):
            setup.traits["manual-optimization"] = Known(True, manual)
        elif isinstance(model, Instance) and isinstance(
            switch := model.node("automatic_optimization"), UnknownNode
        ):
            setup.traits["manual-optimization"] = read.unknown(switch)
        self._hooks.training_step(manual is not None)
        self._hooks.remaining_hooks(self._trainer, callbacks)
        self._read_checkpoints(callbacks)
        checkpoints.read_resume(self._call, self._program, setup)

    def _hook(self, name: str, *arguments: Node) -> Node | None:
        if isinstance(self._model, Instance):
            return self._interpreter.call_method(self._model, name, *arguments)
        return None

    def _missing_hook_result(self) -> Node:
        """Return the value to assume for a hook that the local files do not define."""
        if not isinstance(self._model, Instance):
            return unknown(self._model.at, self._model)
        if not self._model.externals or is_a(self._model, "LightningModule"):
            return Scalar(None)
        name = self._model.externals[0]
        return UnknownNode(
            self._model.at, f"the source of {name}, which is not among the local files"
        )

    def _callbacks(self) -> list[Node]:
        found: list[Node] = []
        for listed in (self._trainer.node("callbacks"), self._hook("configure_callbacks")):
            found += one_or_many(listed)
            if isinstance(listed, Seq) and (more := listed.node(MORE)):
                found.append(more)
        return found

    def _read_sent_to_ranks(self, callbacks: list[Node]) -> None:
        """Find the unpicklable values in the objects that `ddp_spawn` would send to each rank."""
        for node in (self._model, self._data, *callbacks):
            if isinstance(node, Instance):
                self._setup.sent_to_ranks += unpicklables(node, node.name, node.name, node.at)
        if not isinstance(self._model, Instance):
            self._setup.sent_to_ranks.append(read.unknown(self._model))

    def _run_setup_hooks(self, callbacks: list[Node]) -> None:
        """Interpret `prepare_data`, `setup` and `configure_model`, and list the callbacks."""
        interpreter, hooks, stage = self._interpreter, self._hooks, Scalar("fit")
        for node in (self._model, self._data):
            if isinstance(node, Instance):
                interpreter.heap.store(node.slots, "trainer", Entry(None, self._trainer))
                prepared = hooks.prepare_data(node)
                hooks.call(node, "setup", stage)
                hooks.find_missing_state(node, prepared)
        hooks.configure_model()
        for callback in callbacks:
            hooks.call(callback, "setup", self._trainer, self._model, stage)
            if isinstance(callback, Instance) and (name := lightning_class(callback)):
                self._setup.callbacks.append(NamedLocation(name, callback.at))
                if monitor := text_of(
                    callback.arguments.node("monitor", 0 if name == "EarlyStopping" else 2)
                ):
                    self._setup.monitored.append(NamedLocation(monitor, callback.at))

    def _read_batch(self, config: Node | None) -> None:
        """Fill in the gradient accumulation, the training DataLoader and the micro-batch size."""
        setup, loader = self._setup, self._data
        if stated := read.lookup(config, "gradient_accumulation_steps"):
            is_certain = isinstance(config, Map) and stated is not config.get(MORE)
            is_certain &= not may_be_unset(stated)
            setup.accumulation_in_config = (
                Known(read.data(stated.node), stated.at)
                if is_certain
                else read.unknown(stated.node)
            )
        setup.accumulation = or_default(setup.asked_accumulation, 1)
        if isinstance(loader, Instance) and loader.method("train_dataloader"):
            loader = self._hooks.call(loader, "train_dataloader")
        elif is_none(loader):
            loader = self._hooks.call(self._model, "train_dataloader")
        setup.loader = data.describe(loader, self._program)
        if isinstance(setup.micro_batch, Absent):
            size = setup.loader.value.batch_size if isinstance(setup.loader, Known) else None
            setup.micro_batch = (
                size
                if isinstance(size, Known | Unknown)
                else Unknown("the training DataLoader's batch size, which could not be determined")
            )

    def _read_checkpoints(self, callbacks: list[Node]) -> None:
        setup, interpreter = self._setup, self._interpreter
        setup.checkpoints = checkpoints.checkpoint_kind(self._trainer, callbacks)
        setup.saving = checkpoints.saving(self._trainer, callbacks, setup.checkpoints)
        for callback in callbacks:
            if isinstance(callback, Instance):
                for hook in _CALLBACK_HOOKS:
                    self._hooks.call(callback, hook, self._trainer, self._model)
            setup.callback_state += checkpoints.check_saved_state(
                callback, interpreter, self._trainer, self._model
            )
        if is_a(self._data, "LightningDataModule"):
            setup.module_state += checkpoints.check_saved_state(self._data, interpreter)
        if isinstance(self._model, Instance):
            setup.module_state += checkpoints.check_save_hook(self._model, interpreter)
            setup.saved_modules += hyperparameters.saved_modules(self._model)
            setup.traits["hyperparameter-object"] = hyperparameters.first_unsafe_object(
                self._model, self._program.omegaconf_objects
            )
        elif ASSUMED_CLASS not in self._trainer.slots:
            setup.saved_modules.append(read.unknown(self._model))
