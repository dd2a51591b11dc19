"""Which models are under an engine, and the marks that tie values back to them."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from zdoctor.interpreter.python.objects import External, Instance
from zdoctor.interpreter.python.taint import taints_of
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, clock

T = TypeVar("T")


class Wrap:
    """`outer` is what the engine hands back, which is `inner` itself if it works in place."""

    def __init__(self, setup: Setup, inner: Node, outer: Node, at: Location | None) -> None:
        self.setup, self.inner, self.outer, self.at = setup, inner, outer, at
        self.born = next(clock)
        # The model's layers as it is wrapped, and the frozen ones among them.
        self.parts: set[Node] = set()
        self.frozen: set[Node] = set()


class Parameters(NamedTuple):
    owner: Node
    born: int
    at: Location | None


class Output(NamedTuple):
    wrap: Wrap
    # Where the model was called around its wrapper, if it was.
    bypassed_at: Location | None


class Weights(NamedTuple):
    wrap: Wrap
    has_prefix: bool
    at: Location | None


class FromLoader(NamedTuple):
    """The value comes from this DataLoader."""

    loader: Instance


class Loaded(NamedTuple):
    """The value comes from this call of `from_pretrained`."""

    call: Instance


def taints(kind: type[T], *nodes: Node | None) -> list[T]:
    found = [taint for taint in taints_of(*nodes) if isinstance(taint, kind)]
    return sorted(found, key=lambda taint: str(getattr(taint, "at", "")))


def wrapper(name: str, inner: Node, at: Location | None) -> Instance:
    outer = Instance(External(name), at)
    outer.slots["module"], outer.taints = Entry(at, inner), inner.taints
    return outer
