"""Tracks the conditions, loops and `with` blocks around the statement being interpreted."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from zdoctor.interpreter.python.objects import Scope
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import sample, taints_of
from zdoctor.model.actions import Guard, Ranks
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

T = TypeVar("T")


class Loop(NamedTuple):
    """One enclosing loop. `source` is the iterable, or the condition of a `while`."""

    at: Location
    source: Node
    # True if this iteration represents an unknown number of iterations.
    is_repeated: bool
    # When the iteration began, on the clock that `Slots.created_at` uses.
    started_at: int
    syntax: ast.For | ast.While
    scope: Scope


class Context:
    """The stacks of enclosing conditions, loops and blocks, outermost first."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.loops: list[Loop] = []
        # The names of the enclosing context managers and framework hooks, and "try" for a block
        # that has exception handlers.
        self.within: list[str] = []
        # The number of `if` statements so far whose outcome was known.
        self.decided = 0
        # True while the main script runs code that importing the script would run too.
        self.runs_on_import = False

    def decide(self, test: Node) -> bool | None:
        """Return the truth of `test` on the ranks that reach this point, or None if unknown."""
        for guard in self.guards:
            if guard.ranks != "all":
                return truth(sample(test, guard.ranks == "others"))
        return truth(test)

    def guard(self, test: Node, outcome: bool, at: Location) -> Guard:
        """Return the guard of the branch that runs when `test` evaluates to `outcome`."""
        answers = [truth(sample(test, index)) for index in (0, 1)]
        first, other = (answer is not (not outcome) for answer in answers)
        ranks: Ranks = "all" if first == other else "first" if first else "others"
        return Guard(at, ranks, taints_of(test), len(self.loops), None not in answers)


@contextlib.contextmanager
def pushed(stack: list[T], *items: T | None) -> Iterator[None]:
    """Push the items that are not None onto `stack` for the duration of the block."""
    before = len(stack)
    stack += [item for item in items if item is not None]
    try:
        yield
    finally:
        del stack[before:]
