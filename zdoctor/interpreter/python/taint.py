"""What an unknown value is computed from, and values that differ between ranks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Literal, NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Map, Node, Scalar, Seq, UnknownNode

RANK, BATCH, LOSS, MODULO, TYPE_TEST = "rank", "batch", "loss", "modulo", "type-test"
# It was worked out from the values in this rank's batch; it was yielded on a further pass.
DATA, REPEATED = "data", "repeated"
# It comes from the clock or from chance, and so differs between processes.
CHANCE = "chance"
Scope = Literal["global", "local"] | None
_MAX_ITEMS_SEARCHED = 24


class Divided(NamedTuple):
    """The value was divided here by something that is named after gradient accumulation."""

    at: Location


class ByRank(UnknownNode):
    """A value as rank 0 has it, and as rank 1 has it, which stands for all the others."""

    def __init__(self, first: Node, other: Node, at: Location | None, scope: Scope = None):
        super().__init__(
            at, f"the value at {at.path}:{at.line}, which differs by rank" if at else ""
        )
        self.samples = first, other
        # Set if it is that rank itself, or a device named after it.
        self.scope = scope
        self.taints = first.taints | other.taints | {RANK}


class UnknownIterable(UnknownNode):
    """Something to loop over, of unknown length. `item` stands for each of its items."""

    def __init__(self, item: Node, source: Node, at: Location | None) -> None:
        super().__init__(at)
        self.item, self.source, self.taints = item, source, taints_of(source)


def rank(at: Location | None, scope: Scope = "local", as_text: bool = False) -> ByRank:
    first, other = (Scalar(str(number) if as_text else number, at) for number in (0, 1))
    return ByRank(first, other, at, scope)


def is_first(at: Location | None) -> ByRank:
    return ByRank(Scalar(True, at), Scalar(False, at), at)


def sample(node: Node, index: int) -> Node:
    return node.samples[index] if isinstance(node, ByRank) else node


def on_each_rank(compute: Callable[..., Node], at: Location | None, *nodes: Node) -> Node:
    """`compute(*nodes)`, once for each sample rank if any of the nodes differs by rank."""
    if not any(isinstance(node, ByRank) for node in nodes):
        return compute(*nodes)
    first, other = (compute(*(sample(node, index) for node in nodes)) for index in (0, 1))
    if isinstance(first, Scalar) and isinstance(other, Scalar) and first.value is other.value:
        return first if isinstance(first.value, bool) else ByRank(first, other, at)
    return ByRank(first, other, at)


def converted(node: ByRank, change: Callable[[Node], Node], at: Location | None) -> ByRank:
    """The same rank in another form, such as a number or a device."""
    return ByRank(change(node.samples[0]), change(node.samples[1]), at, node.scope)


def taints_of(*nodes: Node | None, depth: int = 3) -> frozenset[object]:
    """The marks of the nodes, and of what the lists and dictionaries among them hold."""
    found = Node.taints
    for node in filter(None, nodes):
        if node.taints:
            found |= node.taints
        if depth and isinstance(node, Map | Seq):
            items = islice(node.slots.values(), _MAX_ITEMS_SEARCHED)
            found |= taints_of(*(entry.node for entry in items), depth=depth - 1)
    return found


def tainted(node: Node, *taints: object) -> Node:
    """For a node that was just made."""
    node.taints = node.taints.union(taints)
    return node
