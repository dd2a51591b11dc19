"""Listens to what a program does with Lightning, and makes a Setup at each `fit`."""

from __future__ import annotations

from zdoctor.frontends.lightning import modules, strategy
from zdoctor.frontends.lightning.clipping import Clip
from zdoctor.frontends.lightning.fit import Fit
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.program import Program
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.syntax.python.objects import Arguments, Instance, Library
from zdoctor.syntax.python.operators import truth
from zdoctor.syntax.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Opaque,
    Scalar,
    Seq,
    Slots,
    is_none,
    one_or_many,
    text_of,
    unseen_slots,
)


class LightningLibrary(Library):
    def __init__(self, program: Program) -> None:
        self._program, self._machine = program, program.machine
        # Each Trainer with the setups of its `fit` calls, or None while it has not been used.
        self._trainers: dict[Instance, list[Setup] | None] = {}
        self._clips: list[Clip] = []
        # While a `fit` is followed, the calls of `save_checkpoint` that its hooks make.
        self._saves_in_hooks: list[Arguments] | None = None
        # LightningCLI saves a module's config as its hyperparameters, never the live objects.
        self.hparams_come_from_config = False
        self._machine.libraries.append(modules.ModuleLibrary(self._machine.heap))

    def finish(self) -> None:
        """A Trainer whose use we did not see is presumably fitted somewhere."""
        for trainer, setups in list(self._trainers.items()):
            if setups is None:
                needs = f"the module that the Trainer at {trainer.at} is to fit"
                self.fit(trainer, Arguments(trainer.at, [Opaque(trainer.at, needs)]))

    def fit(self, trainer: Instance, arguments: Arguments) -> Setup:
        saves: list[Arguments] = []
        self._saves_in_hooks = saves
        try:
            setup = Fit(self._program, trainer, arguments, self._clips).describe()
        finally:
            self._saves_in_hooks = None
        self._program.setups.append(setup)
        self._trainers[trainer] = [*(self._trainers.get(trainer) or []), setup]
        for save in saves:
            self._trainer_method(trainer, "save_checkpoint", save)
        return setup

    def leave_unfitted(self, trainer: Instance) -> None:
        self._trainers[trainer] = self._trainers.get(trainer) or []

    def constructed(self, instance: Instance) -> None:
        if is_a(instance, "DeepSpeedStrategy"):
            strategy.configure_deepspeed(instance, self._program)
        elif is_a(instance, "Trainer"):
            self._trainers[instance] = None
            given = instance.arguments.entry("strategy") or Entry(None, Scalar("auto"))
            instance.slots["strategy"] = Entry(given.at, strategy.resolve(given, self._machine))
            listed = instance.arguments.node("callbacks")
            more = listed.node(MORE) if isinstance(listed, Seq) else None
            callbacks = Seq(listed.at if listed else instance.at, one_or_many(listed), more=more)
            instance.slots["callbacks"] = Entry(instance.at, callbacks)

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if is_a(owner, "Trainer"):
            if self._saves_in_hooks is None:
                self._trainer_method(owner, name, arguments)
            elif name == "save_checkpoint":
                self._saves_in_hooks.append(arguments)
        elif name == "state_dict" and lightning_class(owner):
            # What Lightning's own classes put in is plain; a subclass may go on to add to it.
            return Map(arguments.at, unseen_slots(Opaque(arguments.at)))
        elif name == "save_hyperparameters" and isinstance(owner, Instance):
            self._save_hyperparameters(owner, arguments)
        elif name in ("clip_gradients", "configure_gradient_clipping") and isinstance(
            owner, Instance
        ):
            self._clips.append(Clip(arguments, self._machine.heap.depth))
        else:
            return None
        return Opaque(arguments.at)

    def _trainer_method(self, trainer: Instance, name: str, arguments: Arguments) -> None:
        if name == "fit":
            self.fit(trainer, arguments)
        elif name in ("validate", "test", "predict"):
            self.leave_unfitted(trainer)
        elif name == "save_checkpoint":
            only_weights = truth(arguments.node("weights_only", 1) or Scalar(False))
            for setup in self._trainers.get(trainer) or ():
                if not (isinstance(setup.checkpoints, Known) and setup.checkpoints.value == "full"):
                    is_full = only_weights is False
                    setup.checkpoints = Known("full" if is_full else "weights", arguments.at)

    def _save_hyperparameters(self, owner: Instance, arguments: Arguments) -> None:
        at = arguments.at
        captured, declared = self._init_arguments(owner)
        saved = Map(at, Slots(captured.items()))
        names = [text_of(node) for node in arguments.positional]
        if all(names):
            saved.slots = Slots((k, e) for k, e in captured.items() if not names or k in names)
        elif isinstance(whole := arguments.positional[names.index(None)], Map | Instance):
            saved.slots = Slots(whole.slots.items())
        else:
            self._machine.heap.forget(saved, Opaque(at))
        saved.slots = Slots((key, Entry(at, entry.node)) for key, entry in saved.slots.items())

        before = owner.node("hparams")
        if isinstance(before, Map):
            saved.slots = Slots([*before.slots.items(), *saved.slots.items()])
        ignore = arguments.node("ignore")
        if ignore and not is_none(ignore):
            ignored = [text_of(node) for node in one_or_many(ignore)]
            for name in ignored:
                saved.slots.pop(name, None)
            if None in ignored or (isinstance(ignore, Seq) and not ignore.exact):
                saved.slots = Slots([(MORE, Entry(at, Opaque(ignore.at)))])

        heap = self._machine.heap
        heap.store(owner.slots, "hparams", Entry(at, saved))
        if not self.hparams_come_from_config:
            heap.store(owner.slots, modules.PICKLED_HPARAMS, Entry(at, saved))
            heap.store(owner.slots, modules.DECLARED_MODULES, Entry(at, Seq(at, declared)))

    def _init_arguments(self, owner: Instance) -> tuple[Slots, list[Node]]:
        """The arguments of the running `__init__` calls, and those annotated as modules."""
        captured, declared = Slots(), []
        for frame in self._machine.initialisers(owner):
            assert frame.function_run is not None
            signature = frame.function_run.syntax.args
            for parameter in [*signature.posonlyargs, *signature.args, *signature.kwonlyargs][1:]:
                if entry := frame.scope.get(parameter.arg):
                    captured[parameter.arg] = entry
                    if parameter.annotation and modules.names_module(
                        self._machine.evaluate(parameter.annotation, frame.scope)
                    ):
                        declared.append(entry.node)
            rest = frame.scope.node(signature.kwarg.arg) if signature.kwarg else None
            if isinstance(rest, Map):
                captured.update(rest.slots)
        return captured, declared
