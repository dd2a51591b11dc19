"""Interprets the hooks of a LightningModule and its callbacks, to record what they do."""

from __future__ import annotations

import ast
import re

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import accumulation, modules
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.interpreter.python.context import pushed
from zdoctor.interpreter.python.objects import Arguments, Class, Function, Instance
from zdoctor.interpreter.python.taint import BATCH, LOSS, RANK, tainted
from zdoctor.model.actions import Guard
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, is_none

_RUN_BY_LIGHTNING = re.compile(r"on_\w+|(validation|test|predict|optimizer)_step|backward|teardown")
# What a hook can ask to find out whether this batch ends in an update.
_TELL_UPDATES = {
    "accumulate_grad_batches",
    "global_step",
    "_should_accumulate",
    "is_gradient_accumulation_boundary",
}


def user_methods(instance: Node | None) -> dict[str, Function]:
    """Return the methods that an object's user-defined classes define, by name."""
    lineage = (
        instance.cls.mro
        if isinstance(instance, Instance) and isinstance(instance.cls, Class)
        else []
    )
    entries = [
        item for cls in reversed(lineage) if isinstance(cls, Class) for item in cls.entries()
    ]
    return {str(name): entry.node for name, entry in entries if isinstance(entry.node, Function)}


class Hooks:
    """Interprets the hooks of one `fit`, and sets the traits that they reveal on its Setup."""

    def __init__(self, program: Program, loop: LoopStub, model: Node, setup: Setup) -> None:
        self._program, self._interpreter, self._loop = program, program.interpreter, loop
        self._model, self._setup = model, setup

    def call(self, owner: Node | None, name: str, *given: Node) -> Node | None:
        """Interpret a hook and return its result, or None if the user's code does not define it."""
        if not (isinstance(owner, Instance) and owner.method(name)):
            return None
        hook = self._interpreter.attribute(owner, name, owner.at)
        with pushed(self._interpreter.context.within, name):
            return self._program.attempt(hook, Arguments(hook.at, list(given)))

    def prepare_data(self, owner: Node | None) -> dict[str, tuple[Entry, Entry | None]]:
        """Interpret `prepare_data`, and return the (new, old) entry of each attribute that it sets.

        Only one rank per node runs this hook, so its writes are undone.
        """
        if not (isinstance(owner, Instance) and (hook := owner.method("prepare_data")) and hook.at):
            return {}
        guard = Guard(hook.at, "first", frozenset({RANK}), 0)
        with (
            self._interpreter.heap.speculate() as writes,
            pushed(self._interpreter.context.guards, guard),
        ):
            self.call(owner, "prepare_data")
        return {
            str(name): (entry, owner.slots.get(name))
            for (_, name), (slots, entry) in writes.items()
            if slots is owner.slots and entry and name is not MORE
        }

    def find_missing_state(
        self, owner: Node | None, prepared: dict[str, tuple[Entry, Entry | None]]
    ) -> None:
        """Flag an attribute that only `prepare_data` sets, but `setup` or a dataloader hook reads.

        Call this after `setup`, with the result of `Hooks.prepare_data`.
        """
        methods = user_methods(owner)
        for name, (entry, before) in prepared.items():
            assert isinstance(owner, Instance)
            if owner.slots.get(name) is not before:
                continue
            has_fallback = rf"self\.{name} (=|is)|(if|not) self\.{name}\b|attr\(self"
            for key, hook in methods.items():
                text = (
                    ast.unparse(hook.syntax)
                    if key == "setup" or key.endswith("_dataloader")
                    else ""
                )
                if re.search(rf"self\.{name}\b", text) and not re.search(has_fallback, text):
                    is_missing = is_none(before and before.node)
                    self._setup.traits["state-from-prepare-data"] = Known(
                        (name, is_missing), entry.at, hook.at
                    )

    def configure_model(self) -> None:
        """Interpret `configure_model` twice, and flag it if the second call builds new layers."""
        model = self._model
        self.call(model, "configure_model")
        with self._interpreter.heap.speculate() as writes:
            self.call(model, "configure_model")
        for slots, entry in writes.values():
            is_new = entry and entry.node is not None and modules.is_module(entry.node)
            if (
                isinstance(model, Instance)
                and slots is model.slots
                and entry
                and is_new
                and entry.node not in modules.parts(model)
            ):
                self._setup.traits["rebuilds-model"] = Known(True, entry.at)

    def training_step(self, is_manual: bool) -> None:
        """Interpret `training_step`, to find unused layers, a divided loss or a `None` result."""
        model, setup, results = self._model, self._setup, []
        if not (step := user_methods(model).get("training_step")):
            return
        batch = tainted(UnknownNode(step.at), BATCH, LOSS)

        def run() -> None:
            results.append(self.call(model, "training_step", batch, UnknownNode(step.at)))

        if (
            isinstance(model, Instance)
            and isinstance(setup.engine, Known)
            and setup.engine.value == "ddp"
        ):
            trace = self._loop.forward.interpret(run)
            trace.entered.append(model)
            trace.is_complete &= None not in results
            setup.unused_layers += self._loop.forward.unused_layers(model, trace)
        else:
            with self._interpreter.heap.speculate():
                run()
        result = next(iter(results), None)
        if is_manual or result is None:
            return
        loss = result.node("loss") or result if isinstance(result, Map) else result
        if divided_at := accumulation.division_of(loss, setup):
            self._program.record(
                "backward", "lightning", step.at, [setup], divided_at=divided_at, bypassed_at=None
            )
        options = result.options if isinstance(result, UnknownNode) and result.options else [result]
        none_result = next(
            (each for each in options if isinstance(each, Scalar) and each.value is None), None
        )
        if none_result and len(options) > 1:
            setup.traits["step-returns-none"] = Known(True, none_result.at)
        for handler in (n for n in ast.walk(step.syntax) if isinstance(n, ast.ExceptHandler)):
            for line in (n for n in ast.walk(handler) if isinstance(n, ast.Return)):
                if step.at and (line.value is None or getattr(line.value, "value", 0) is None):
                    setup.traits["step-returns-none"] = Known(
                        True, step.at._replace(line=line.lineno)
                    )

    def remaining_hooks(self, trainer: Instance, callbacks: list[Node]) -> None:
        """Interpret Lightning's other hooks, and flag extra work in `optimizer_step`."""
        for owner in (self._model, *callbacks):
            for name, method in user_methods(owner).items():
                if _RUN_BY_LIGHTNING.fullmatch(name):
                    batch = [tainted(UnknownNode(method.at), BATCH)] * name.endswith("_step")
                    with self._interpreter.heap.speculate():
                        self.call(
                            owner,
                            name,
                            *(batch if owner is self._model else [trainer, self._model]),
                        )
        if hook := user_methods(self._model).get("optimizer_step"):
            body = getattr(hook.syntax, "body", [])
            work = [n for n in body if not re.search(r"step\(|zero_grad|^['\"]", ast.unparse(n))]
            counts = any(
                isinstance(n, ast.Mod) or getattr(n, "attr", None) in _TELL_UPDATES
                for n in ast.walk(hook.syntax)
            )
            if work and hook.at and not counts:
                self._setup.traits["works-after-optimizer-step"] = Known(
                    True, hook.at._replace(line=work[0].lineno), hook.at
                )
