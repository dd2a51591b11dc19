"""The tree that JSON, YAML, shell words and Python values are all read into."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from zdoctor.model.values import Location

MAX_DEPTH = 100
MAX_NODES = 500_000
# The key under which a container says that it may hold more than we know.
MORE = object()
clock = itertools.count()


class Unparsable(Exception):
    """The file's own consumer would refuse it."""

    def __init__(self, at: Location, cause: str, fix: str = "correct the syntax") -> None:
        super().__init__(cause)
        self.at, self.cause, self.fix = at, cause, fix


class Refused(Exception):
    """We cannot or will not read the file. That says nothing about whether it is sound."""


class Node:
    # What the value is computed from, for the few origins that rules ask about.
    taints: frozenset[object] = frozenset()

    def __init__(self, at: Location | None) -> None:
        self.at = at


class Scalar(Node):
    def __init__(self, value: object, at: Location | None = None) -> None:
        self.value, self.at = value, at


class UnknownNode(Node):
    """A value that only a run could tell. With `options`, it is one of them; None is "not set"."""

    def __init__(
        self, at: Location | None, needs: str = "", options: tuple[Node | None, ...] = ()
    ) -> None:
        self.at, self.options = at, options
        where = f" at {at.path}:{at.line}" if at else ""
        self.needs = needs or f"the value{where}, which is known only at run time"


class Entry(NamedTuple):
    """A value, and the place of the key or name that it is stored under."""

    at: Location | None
    node: Node
    # The entry of an earlier layer that this one overrode.
    lost: Entry | None = None


class Slots(dict[Hashable, Entry]):
    """All state that can change. `born` tells a branch whether the state is older than itself."""

    def __init__(self, entries: Iterable[tuple[Hashable, Entry]] = ()) -> None:
        super().__init__(entries)
        self.born = next(clock)


class Container(Node):
    def __init__(self, at: Location | None, slots: Slots | None = None) -> None:
        self.at = at
        self.slots = Slots() if slots is None else slots

    def get(self, key: Hashable) -> Entry | None:
        """The entry for `key`, which is opaque where there may be one that we cannot see."""
        return self.slots.get(key) or self.slots.get(MORE)

    def node(self, key: Hashable) -> Node | None:
        entry = self.get(key)
        return entry.node if entry else None

    def entries(self) -> Iterator[tuple[Hashable, Entry]]:
        return ((key, entry) for key, entry in list(self.slots.items()) if key is not MORE)

    @property
    def exact(self) -> bool:
        """Whether we know exactly which keys there are."""
        return MORE not in self.slots and not any(map(may_be_unset, self.slots.values()))


class Map(Container):
    # Each is a key, the entry that lost and the entry that won.
    duplicates: tuple[tuple[str, Entry, Entry], ...] = ()

    def add(self, key: Hashable, entry: Entry) -> None:
        """For parsers: as in each of the formats, the last of two equal keys wins."""
        if key in self.slots:
            self.duplicates += ((str(key), self.slots[key], entry),)
        self.slots[key] = entry


class Seq(Container):
    def __init__(
        self,
        at: Location | None,
        items: Iterable[Node] = (),
        kind: str = "list",
        more: Node | None = None,
    ) -> None:
        super().__init__(at, Slots(enumerate(Entry(item.at, item) for item in items)))
        self.kind = kind
        if more is not None:
            self.slots[MORE] = Entry(more.at, more)

    @property
    def items(self) -> list[Node]:
        return [entry.node for _, entry in self.entries()]


def may_be_unset(entry: Entry) -> bool:
    return isinstance(entry.node, UnknownNode) and None in entry.node.options


def text_of(node: Node | None) -> str | None:
    return node.value if isinstance(node, Scalar) and isinstance(node.value, str) else None


def is_none(node: Node | None) -> bool:
    """Whether a value is missing or null."""
    return node is None or (isinstance(node, Scalar) and node.value is None)


def one_or_many(node: Node | None) -> list[Node]:
    """The items of a setting that takes a list, a single item, or nothing."""
    if isinstance(node, Seq):
        return node.items
    return [] if node is None or is_none(node) else [node]


def unseen_slots(why: Node) -> Slots:
    """Contents of which nothing is known."""
    return Slots([(MORE, Entry(why.at, why))])


def plain(node: Node, depth: int = 0) -> object:
    """The node as Python data. Raises ValueError where a part of it is not known."""
    if isinstance(node, Scalar):
        return node.value
    # Python data can hold itself, or hold one list many times over.
    if isinstance(node, Map | Seq) and node.exact and depth < 4 and len(node.slots) < 50:
        data = {key: plain(entry.node, depth + 1) for key, entry in node.entries()}
        return data if isinstance(node, Map) else list(data.values())
    raise ValueError("not plain data")


def rebuilt(node: Node, leaf: Callable[[Node], Node] = lambda node: node) -> Node:
    """A copy of a parsed tree, with `leaf` of each value that holds no others."""
    if isinstance(node, Seq):
        return Seq(node.at, [rebuilt(item, leaf) for item in node.items])
    if not isinstance(node, Map):
        return leaf(node)
    entries = ((key, e._replace(node=rebuilt(e.node, leaf))) for key, e in node.slots.items())
    result = Map(node.at, Slots(entries))
    result.duplicates = node.duplicates
    return result
