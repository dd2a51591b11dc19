"""Decides which calls of the user's functions are not interpreted, to keep a check fast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from zdoctor.interpreter.python.objects import Arguments, Function, Instance
from zdoctor.interpreter.python.statements import Frame
from zdoctor.parsers.tree import Map, Node, Seq

if TYPE_CHECKING:
    from zdoctor.interpreter.python.interpreter import Interpreter

_MAX_CALL_DEPTH = 24
_MAX_RECURSION, _MAX_RECURSION_ON_DATA = 2, 8
# The steps that one function may take in all, over calls that build nothing and record nothing.
_MAX_IDLE_STEPS = 3_000


class CallLimits:
    """The limits on calls, and what each function has cost so far."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._idle_steps: Counter[Function] = Counter()
        # The number of calls that were not interpreted, and of actions that stubs have recorded.
        self.skipped_calls = self.actions = 0
        # If set, a call outside an import is interpreted only if this returns True for it.
        self.enters: Callable[[Function, Arguments], bool] | None = None

    @property
    def skims(self) -> bool:
        """Whether `enters` applies at this point. If so, a loop's body is interpreted only once."""
        return self.enters is not None and not self._interpreter.importer.depth

    def leaves_out(self, function: Function, arguments: Arguments) -> bool:
        """Return whether `enters` rejects the call, or earlier ones were costly and showed nothing.

        That cuts off a tokenizer in a loop, and a model zoo that registers thousands of models.
        """
        is_spent = self._idle_steps[function] > _MAX_IDLE_STEPS and not self._interpreter.on_read
        is_rejected = (
            self.enters is not None and self.skims and not self.enters(function, arguments)
        )
        self.skipped_calls += is_spent or is_rejected
        return is_spent or is_rejected

    def is_too_deep(self, function: Function, arguments: Arguments) -> bool:
        frames = self._interpreter.frames
        repeats = sum(frame.running_function is function for frame in frames)
        # A function that descends into known data ends by itself, at the data's depth.
        walks_data = repeats and _is_inside(arguments, frames[-1])
        limit = _MAX_RECURSION_ON_DATA if walks_data else _MAX_RECURSION
        is_over = repeats > limit or len(frames) >= _MAX_CALL_DEPTH
        self.skipped_calls += is_over
        return is_over

    def measure(self, function: Function, run: Callable[[], Node]) -> Node:
        """Return `run()`, which interprets one call, and count its steps if it showed nothing."""
        interpreter = self._interpreter
        steps, actions = interpreter.steps, self.actions
        result = run()
        is_object = isinstance(result, Instance) and result.is_constructed
        builds = is_object or isinstance(result, Map) or function.name == "__init__"
        if interpreter.importer.depth or (actions == self.actions and not builds):
            self._idle_steps[function] += interpreter.steps - steps
        return result


def _is_inside(arguments: Arguments, caller: Frame) -> bool:
    """Return whether an argument is an item of one of the caller's lists or dicts."""
    held = (entry.node for entry in caller.scope.slots.values())
    return any(
        entry.node in arguments.positional
        for node in held
        if isinstance(node, Map | Seq)
        for _, entry in node.entries()
    )
