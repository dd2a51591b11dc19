"""The conditions, loops and `with` blocks around the statement that is being followed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import sample, taints_of
from zdoctor.model.actions import Guard, Ranks
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

T = TypeVar("T")


class Loop(NamedTuple):
    at: Location
    source: Node
    # This turn stands for any number of them.
    is_repeated: bool


class Context:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.loops: list[Loop] = []
        # Context managers by the name that is called, "try" for a handled block, and hooks.
        self.within: list[str] = []

    def decide(self, test: Node) -> bool | None:
        """The truth of a test, on the ranks that get this far."""
        for guard in self.guards:
            if guard.ranks != "all":
                return truth(sample(test, guard.ranks == "others"))
        return truth(test)

    def guard(self, test: Node, outcome: bool, at: Location) -> Guard:
        """For the way that is taken when `test` comes out as `outcome`."""
        answers = [truth(sample(test, index)) for index in (0, 1)]
        first, other = (answer is not (not outcome) for answer in answers)
        ranks: Ranks = "all" if first == other else "first" if first else "others"
        return Guard(at, ranks, taints_of(test), len(self.loops), None not in answers)


@contextlib.contextmanager
def pushed(stack: list[T], *items: T | None) -> Iterator[None]:
    before = len(stack)
    stack += [item for item in items if item is not None]
    try:
        yield
    finally:
        del stack[before:]
