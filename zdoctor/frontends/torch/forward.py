"""Interprets a model's forward pass, to find the layers that it never uses."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules
from zdoctor.interpreter.python.objects import (
    ITEMS,
    Arguments,
    Bound,
    Class,
    Function,
    Instance,
    PackageStub,
)
from zdoctor.interpreter.python.operators import truth, unknown
from zdoctor.model.setup import NamedLocation
from zdoctor.model.values import Known, Unknown, Value
from zdoctor.parsers.tree import Node, Scalar, Seq

# Attributes through which code can use a layer without naming it.
_REACHES_ALL = {
    *("__dict__", "_modules", "children", "get_submodule", "modules", "named_children"),
    *("named_modules", "named_parameters", "parameters"),
}


class ForwardTrace:
    """What the interpreter observed during one forward pass."""

    def __init__(self) -> None:
        # The names of the attributes that were read.
        self.read: set[str] = set()
        # The modules that were called, and those of them whose `forward` was interpreted.
        self.called: list[Instance] = []
        self.entered: list[Instance] = []
        self.checkpointed: list[Node] = []
        # False if a layer may have been used in a way that the interpreter could not see.
        self.is_complete = True


class ForwardStub(PackageStub):
    """Steps into a module's `forward`, but only within `interpret`, because doing so is slow."""

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, program.interpreter
        self._trace: ForwardTrace | None = None
        # Each value on which, or on whose parameters, the program may have turned off gradients.
        self.frozen: list[Node] = []

    @property
    def is_interpreting(self) -> bool:
        return self._trace is not None

    def interpret(self, run: Callable[[], object]) -> ForwardTrace:
        """Call `run` with module calls traced, undo its writes, and return the trace."""
        interpreter, outer = self._interpreter, (self._trace, self._interpreter.on_read)
        trace = self._trace = ForwardTrace()
        interpreter.on_read, skipped = trace.read.add, interpreter.limits.skipped_calls
        try:
            with interpreter.heap.speculate():
                is_done = interpreter.attempt(run)
        finally:
            self._trace, interpreter.on_read = outer
        trace.is_complete &= (
            is_done
            and skipped == interpreter.limits.skipped_calls
            and not trace.read & _REACHES_ALL
        )
        return trace

    def trace_call(self, model: Node) -> ForwardTrace:
        """Trace a call of `model` with unknown arguments."""
        return self.interpret(lambda: self.method(model, "__call__", Arguments.unseen(model.at)))

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if name.startswith("torch.utils.checkpoint.checkpoint") and arguments.positional:
            function, *rest = arguments.positional
            reentrant = arguments.node("use_reentrant") or Scalar(True)
            if truth(reentrant) and self._trace:
                is_repeat = function in self._trace.checkpointed and modules.trainable(function)
                self._trace.checkpointed.append(function)
                self._program.record("recompute", "again" if is_repeat else "once", arguments.at)
            return self._interpreter.call(
                function, Arguments(arguments.at, rest, more=arguments.more)
            )
        self._check_escapes(arguments)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if self._trace is None:
            return None
        if name != "__call__" or not (isinstance(owner, Instance) and modules.is_module(owner)):
            self._check_escapes(arguments)
            return None
        self._trace.called.append(owner)
        if owner.method("forward"):
            self._trace.entered.append(owner)
            return self._interpreter.call(
                self._interpreter.attribute(owner, "forward", None), arguments
            )
        if isinstance(items := owner.node(ITEMS), Seq):
            for item in items.items:
                self._interpreter.call(item, arguments)
        return unknown(arguments.at, *arguments.nodes())

    def _check_escapes(self, arguments: Arguments) -> None:
        """Mark the trace incomplete if external code gets a module or function that it may call."""
        for node in arguments.nodes() if self._trace else ():
            is_user_module = (
                isinstance(node, Instance)
                and isinstance(node.cls, Class)
                and modules.is_module(node)
            )
            if self._trace and (is_user_module or isinstance(node, Function | Bound)):
                self._trace.is_complete = False

    def unused_layers(self, model: Node, trace: ForwardTrace) -> Iterator[Value[NamedLocation]]:
        """Yield the trainable layers of `model` that the traced forward pass never accessed."""
        if not (isinstance(model, Instance) and model in trace.entered):
            return
        held = [child for part in modules.parts(model) for child in modules.children(part)]
        for owner in dict.fromkeys(trace.entered):
            if not all(name.endswith((".Module", ".LightningModule")) for name in owner.externals):
                continue
            for name, entry in owner.entries():
                layer = entry.node
                if name in trace.read or held.count(layer) != 1 or not modules.trainable(layer):
                    continue
                if (
                    not trace.is_complete
                    or self._may_be_frozen(layer)
                    or _is_tied(owner, str(name))
                ):
                    yield Unknown(
                        f"to know whether {owner.name}.{name} is trainable and affects the loss"
                    )
                else:
                    yield Known(NamedLocation(f"{owner.name}.{name}", entry.at), entry.at)

    def _may_be_frozen(self, layer: Node) -> bool:
        inside = modules.parts(layer)
        return (
            any(
                not isinstance(each, Instance)
                or not each.is_constructed
                or each in inside
                or layer in modules.parts(each)
                for each in self.frozen
            )
            or self._program.may_have_used("*freeze*", "*params_and_buffers_to_ignore*")
            or isinstance(
                self._program.code.may_use(("requires_grad=*", "requires_grad_")), Unknown
            )
        )


def _is_tied(owner: Instance, name: str) -> bool:
    """Return whether the class appears to tie the layer's `weight` to another layer."""
    lineage = [c for c in getattr(owner.cls, "mro", []) if isinstance(c, Class)]
    functions = [e.node for c in lineage for _, e in c.entries() if isinstance(e.node, Function)]
    return any(
        isinstance(syntax, ast.Assign) and f".{name}.weight" in ast.unparse(syntax)
        for function in functions
        for syntax in ast.walk(function.syntax)
    )
