"""The nodes that represent JSON, YAML, shell words and Python values, with their locations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from zdoctor.model.values import Location

MAX_DEPTH = 100
MAX_NODES = 500_000
# A container has an entry under this key if it may hold more items than those that are known.
MORE = object()
# Orders the creation of containers and the start of branches.
clock = itertools.count()


class Unparsable(Exception):
    """The program that reads this file would reject it.

    `cause` completes the sentence "The file is ...", and `fix` is the advice for the user.
    """

    def __init__(self, at: Location, cause: str, fix: str = "correct the syntax") -> None:
        super().__init__(cause)
        self.at, self.cause, self.fix = at, cause, fix


class NotAnalyzed(Exception):
    """zdoctor cannot read the file, or it exceeds a limit. The file itself may well be valid.

    The message is the reason, which the report prints after the file's path.
    """


class Node:
    """A value, with the location where it was written or computed."""

    # What the value was computed from, such as the rank or the loss. See
    # `zdoctor.interpreter.python.taint`.
    taints: frozenset[object] = frozenset()

    def __init__(self, at: Location | None) -> None:
        self.at = at


class Scalar(Node):
    """A known string, number, boolean or None."""

    def __init__(self, value: object, at: Location | None = None) -> None:
        self.value, self.at = value, at


class UnknownNode(Node):
    """A value that is known only at run time.

    `needs` names the missing information, and is printed as "<rule>: needs <text>". If there are
    `options`, the value is one of them, and None among them means "not set".
    """

    def __init__(
        self, at: Location | None, needs: str = "", options: tuple[Node | None, ...] = ()
    ) -> None:
        self.at, self.options = at, options
        what = f"the value at {at.path}:{at.line}, which" if at else "a value that"
        self.needs = needs or f"{what} is known only at run time"


class Entry(NamedTuple):
    """A value, and the location of the key or name that it is stored under."""

    at: Location | None
    node: Node
    # The entry from an earlier config layer that this one overrides.
    lost: Entry | None = None


class Slots(dict[Hashable, Entry]):
    """The mutable contents of a container.

    `created_at` is the creation time on `clock`. It tells the interpreter whether the container
    existed before the current branch started.
    """

    def __init__(self, entries: Iterable[tuple[Hashable, Entry]] = ()) -> None:
        super().__init__(entries)
        self.created_at = next(clock)


class Container(Node):
    """A node that holds entries by key: a mapping, a sequence, an object or a scope."""

    def __init__(self, at: Location | None, slots: Slots | None = None) -> None:
        self.at = at
        self.slots = Slots() if slots is None else slots

    def get(self, key: Hashable) -> Entry | None:
        """Return the entry for `key`, an unknown entry if the key may exist, or else None."""
        return self.slots.get(key) or self.slots.get(MORE)

    def node(self, key: Hashable) -> Node | None:
        entry = self.get(key)
        return entry.node if entry else None

    def entries(self) -> Iterator[tuple[Hashable, Entry]]:
        """Yield the known keys and their entries."""
        return ((key, entry) for key, entry in list(self.slots.items()) if key is not MORE)

    @property
    def exact(self) -> bool:
        """Whether the set of keys is known exactly."""
        return MORE not in self.slots and not any(map(may_be_unset, self.slots.values()))


class Map(Container):
    """A JSON object, YAML mapping or Python dict."""

    # For each repeated key: its name, the overridden entry and the entry that takes effect.
    duplicates: tuple[tuple[str, Entry, Entry], ...] = ()

    def add(self, key: Hashable, entry: Entry) -> None:
        """Add a parsed entry, and record a duplicate key. As in every format, the last one wins."""
        if key in self.slots:
            self.duplicates += ((str(key), self.slots[key], entry),)
        self.slots[key] = entry


class Seq(Container):
    """A list, or the Python type that `kind` names. `more` represents any unknown further items."""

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
    """Return whether the entry exists on some branches only."""
    return isinstance(entry.node, UnknownNode) and None in entry.node.options


def text_of(node: Node | None) -> str | None:
    """Return the node's value if it is a known string, and otherwise None."""
    return node.value if isinstance(node, Scalar) and isinstance(node.value, str) else None


def is_none(node: Node | None) -> bool:
    """Return whether a value is missing or null."""
    return node is None or (isinstance(node, Scalar) and node.value is None)


def one_or_many(node: Node | None) -> list[Node]:
    """Return the items of a setting that accepts a list, a single item or nothing."""
    if isinstance(node, Seq):
        return node.items
    return [] if node is None or is_none(node) else [node]


def unseen_slots(why: Node) -> Slots:
    """Return slots in which every key has the unknown value `why`."""
    return Slots([(MORE, Entry(why.at, why))])


def plain(node: Node, depth: int = 0) -> object:
    """Convert a node to Python data. Raise ValueError if any part is unknown or too large."""
    if isinstance(node, Scalar):
        return node.value
    # The limits are needed because Python data can contain itself, or one list many times over.
    if isinstance(node, Map | Seq) and node.exact and depth < 4 and len(node.slots) < 50:
        data = {key: plain(entry.node, depth + 1) for key, entry in node.entries()}
        return data if isinstance(node, Map) else list(data.values())
    raise ValueError("not plain data")


def rebuilt(node: Node, leaf: Callable[[Node], Node] = lambda node: node) -> Node:
    """Return a copy of a parsed tree, with `leaf` applied to each value that is not a container."""
    if isinstance(node, Seq):
        return Seq(node.at, [rebuilt(item, leaf) for item in node.items])
    if not isinstance(node, Map):
        return leaf(node)
    entries = ((key, e._replace(node=rebuilt(e.node, leaf))) for key, e in node.slots.items())
    result = Map(node.at, Slots(entries))
    result.duplicates = node.duplicates
    return result
