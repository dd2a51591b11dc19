"""Records which names the interpreted code calls, reads and sets, and which code was left out."""

from __future__ import annotations

import ast
from typing import NamedTuple

from zdoctor.interpreter.python.context import Context
from zdoctor.interpreter.python.objects import (
    Arguments,
    Bound,
    Class,
    External,
    Function,
    Instance,
    Member,
    Scope,
)
from zdoctor.interpreter.python.taint import taints_of
from zdoctor.model.actions import Guard
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Container, Node, Scalar, clock, text_of

# Stands for the name of an environment variable that is set, if that name is not known.
ANY_VARIABLE = "environ.?"
_MAX_NAME_PARTS = 6


class RecordedCall(NamedTuple):
    """One call, with what surrounded it and the taints of its receiver and arguments."""

    arguments: Arguments
    loops: tuple[Location, ...]
    within: tuple[str, ...]
    taints: frozenset[object]
    order: int


class Usage:
    """What one program has done so far. The names of its own variables are never recorded."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # The latest call for each name, location and enclosing conditions.
        self.calls: dict[tuple[str, Location | None, tuple[Guard, ...]], RecordedCall] = {}
        # Where and when each name was last used. `set_name` gives the names of what is set.
        self.names: dict[str, tuple[Location | None, int]] = {}
        # The user's functions and classes that the code has referred to, and so may have passed on.
        self.referenced: dict[Function | Class, None] = {}
        self.instantiated: dict[Class, None] = {}
        self.interpreted: set[Function] = set()
        # Exception handlers, and functions that were cut short by a limit.
        self.left_out: dict[ast.AST, Scope] = {}
        # Where each key or attribute that the code has looked up was written.
        self.looked_up: set[Location | None] = set()

    def add(self, other: Usage) -> None:
        self.calls |= other.calls
        self.names |= other.names
        self.referenced |= other.referenced
        self.instantiated |= other.instantiated
        self.interpreted |= other.interpreted
        self.left_out |= other.left_out

    def read(self, node: Node, at: Location | None) -> None:
        """Record that an expression evaluated to `node`."""
        if isinstance(node, External):
            self.names[node.name] = at, next(clock)
        elif isinstance(node, Function | Class):
            self.referenced[node] = None
        elif isinstance(node, Bound):
            self.referenced[node.function] = None

    def read_attribute(self, owner: Node, name: str, at: Location | None) -> None:
        """Record a read of `owner.name`, unless that is the user's own data."""
        if name not in getattr(owner, "slots", ()):
            self.names[dotted(owner, name)] = at, next(clock)
        self.look_up(owner, name)

    def look_up(self, owner: Node | None, key: object) -> None:
        """Record that the code asks `owner` for a key or an attribute."""
        if isinstance(owner, Container) and isinstance(key, str) and key in owner.slots:
            self.looked_up.add(owner.slots[key].at)

    def set(self, owner: Node, name: str, value: Node | None, at: Location | None) -> None:
        """Record that an attribute or key of `owner` is assigned, or deleted if `value` is None."""
        is_off = isinstance(value, Scalar) and (value.value is None or value.value is False)
        self.names[set_name(dotted(owner, name), is_off)] = at, next(clock)

    def call(self, name: str, arguments: Arguments, receiver: Node | None = None) -> None:
        context, at, now = self._context, arguments.at, next(clock)
        self.names[name] = at, now
        if name.rpartition(".")[2] in ("get", "pop") and arguments.positional:
            self.look_up(receiver, text_of(arguments.positional[0]))
        self.calls[name, at, tuple(context.guards)] = RecordedCall(
            arguments,
            tuple(loop.at for loop in context.loops),
            tuple(context.within),
            taints_of(receiver, *arguments.nodes(), depth=1),
            now,
        )

    def pass_keywords(self, callee: External | Member, arguments: Arguments) -> None:
        """Record the keywords of a call of code that is not the user's own."""
        for name, entry in arguments.keywords.entries():
            self.set(callee, str(name), entry.node, entry.at)


def set_name(name: str, is_off: bool) -> str:
    """Return how an assignment is recorded: `name=`, or `name=False` for False and None."""
    return f"{name}=False" if is_off else f"{name}="


def dotted(owner: Node, name: str) -> str:
    """Return `name` after as much of its owner's dotted name as is known."""
    parts = [name]
    while isinstance(owner, Member) and len(parts) < _MAX_NAME_PARTS:
        parts.append(owner.name)
        owner = owner.owner
    if isinstance(owner, Instance):
        owner = owner.cls
    if isinstance(owner, External | Class):
        parts.append(owner.name)
    return ".".join(reversed(parts))
