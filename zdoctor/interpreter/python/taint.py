"""Taints, which record what a value was computed from, and values that differ between ranks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Literal, NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Map, Node, Scalar, Seq, UnknownNode

RANK, BATCH, LOSS, MODULO, TYPE_TEST = "rank", "batch", "loss", "modulo", "type-test"
# DATA: computed from the values in this rank's batch. REPEATED: yielded by a generator that makes
# several passes, from inside nested loops.
DATA, REPEATED = "data", "repeated"
# GRADIENT: read from a parameter's `.grad`. WORLD_SIZE: computed from the number of ranks.
GRADIENT, WORLD_SIZE = "gradient", "world-size"
# The value comes from the clock or a random source, so it differs between processes.
NONDETERMINISTIC = "chance"
Scope = Literal["global", "local"] | None
_MAX_ITEMS_SEARCHED = 24


class Divided(NamedTuple):
    """A taint: at `at`, the loss was divided by `divisor`, which gave `result`."""

    at: Location
    divisor: Node
    result: Node
    # True if the code itself calls the divisor a number of accumulation steps.
    is_named: bool


class ByRank(UnknownNode):
    """A value that differs between ranks.

    It holds two samples: the value on rank 0, and the value on rank 1, which represents all the
    other ranks.
    """

    def __init__(self, first: Node, other: Node, at: Location | None, scope: Scope = None):
        super().__init__(
            at, f"the value at {at.path}:{at.line}, which differs between ranks" if at else ""
        )
        self.samples = first, other
        # Set if the value is the global or local rank itself, or a device named after that rank.
        self.scope = scope
        self.taints = first.taints | other.taints | {RANK}


class UnknownNumber(UnknownNode):
    """An unknown value that is a plain Python number, and so not a tensor."""


class Several(UnknownNumber):
    """A number of ranks or GPUs that is not known. A job is assumed to have at least two."""


class UnknownIterable(UnknownNode):
    """An iterable of unknown length. `item` represents each of its items."""

    def __init__(self, item: Node, source: Node, at: Location | None) -> None:
        super().__init__(at)
        self.item, self.source, self.taints = item, source, taints_of(source)


def rank(at: Location | None, scope: Scope = "local", as_text: bool = False) -> ByRank:
    """Return the process's rank, as a number or, with `as_text`, as a string."""
    first, other = (Scalar(str(number) if as_text else number, at) for number in (0, 1))
    return ByRank(first, other, at, scope)


def is_first(at: Location | None) -> ByRank:
    """Return a value that is True on rank 0 and False on every other rank."""
    return ByRank(Scalar(True, at), Scalar(False, at), at)


def sample(node: Node, index: int) -> Node:
    """Return the node's value on rank 0 (`index` 0) or on the other ranks (`index` 1)."""
    return node.samples[index] if isinstance(node, ByRank) else node


def on_each_rank(compute: Callable[..., Node], at: Location | None, *nodes: Node) -> Node:
    """Return `compute(*nodes)`, computed once per sample if any node differs between ranks."""
    if not any(isinstance(node, ByRank) for node in nodes):
        return compute(*nodes)
    first, other = (compute(*(sample(node, index) for node in nodes)) for index in (0, 1))
    if isinstance(first, Scalar) and isinstance(other, Scalar) and first.value is other.value:
        return first if isinstance(first.value, bool) else ByRank(first, other, at)
    return ByRank(first, other, at)


def converted(node: ByRank, change: Callable[[Node], Node], at: Location | None) -> ByRank:
    """Convert a rank to another form, such as a number or a device, and keep its scope."""
    return ByRank(change(node.samples[0]), change(node.samples[1]), at, node.scope)


def taints_of(*nodes: Node | None, depth: int = 3) -> frozenset[object]:
    """Return the taints of the nodes, and of the items of any lists and dicts among them."""
    found = Node.taints
    for node in filter(None, nodes):
        if node.taints:
            found |= node.taints
        if depth and isinstance(node, Map | Seq):
            items = islice(node.slots.values(), _MAX_ITEMS_SEARCHED)
            found |= taints_of(*(entry.node for entry in items), depth=depth - 1)
    return found


def is_number(node: Node | None) -> bool:
    """Return whether the value, known or not, is a plain Python number."""
    if isinstance(node, Scalar):
        return isinstance(node.value, int | float)
    return isinstance(node, UnknownNumber)


def tainted(node: Node, *taints: object) -> Node:
    """Add taints to `node` in place and return it. Use this only on a newly created node."""
    node.taints = node.taints.union(taints)
    return node
