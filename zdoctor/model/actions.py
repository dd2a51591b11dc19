"""What a program does, in order, and under which conditions."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from zdoctor.model.values import Location

Kind = Literal[
    # Every rank must take part.
    "collective",
    "joint-save",
    # The model.
    "wrap",
    "forward",
    "method",
    "missing-attribute",
    "load-model",
    "recompute",
    "prepare",
    # The training loop.
    "backward",
    "clip",
    "read-gradient",
    "step",
    "break",
    "continue",
    "evaluate",
    # Files.
    "save-weights",
    "load-weights",
    # The process.
    "init-group",
    "pick-device",
    "seed",
    "split-data",
    "make-loader",
    "import",
    "call",
]
Ranks = Literal["all", "first", "others"]


class Guard(NamedTuple):
    """A condition that only a run can decide, or that differs between ranks."""

    at: Location
    ranks: Ranks
    # What it is computed from: "batch", "loss", "modulo", "rank", "type-test".
    marks: frozenset[object]
    # The number of loops that it is inside.
    depth: int
    # It is decided on each rank, and so tests nothing but the rank.
    is_decided: bool = False


class Action(NamedTuple):
    kind: Kind
    # What the user's code calls it.
    name: str
    at: Location | None
    guards: tuple[Guard, ...]
    loops: tuple[Location, ...]
    # The hook and the `with` blocks that it is inside, by name.
    within: tuple[str, ...]
    details: dict[str, Any]
    # An undecided test of the engine around it. Code there is often meant for another engine.
    doubted_at: Location | None = None

    @property
    def rank_guard(self) -> Guard | None:
        """The condition that keeps some rank from getting here."""
        return next((guard for guard in self.guards if guard.ranks != "all"), None)
