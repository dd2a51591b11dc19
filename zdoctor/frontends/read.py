"""Turns entries of a tree into the model's values."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from zdoctor.model.setup import DuplicateKey, Reader
from zdoctor.model.values import ABSENT, Auto, Known, Unknown, Value
from zdoctor.syntax.tree import Entry, Map, Node, Opaque, Scalar, Seq, is_none, plain, text_of

T = TypeVar("T")

_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "0", "f", "n"), False),
}


def unknown(node: Node) -> Unknown:
    return Unknown((node if isinstance(node, Opaque) else Opaque(node.at)).needs)


def lookup(root: Node | None, dotted: str) -> Entry | None:
    """The entry at a path of keys. Where the way is not known, the entry at which it was lost."""
    entry = Entry(root.at, root) if root else None
    for key in filter(None, dotted.split(".")):
        if entry is None or isinstance(entry.node, Scalar | Seq):
            return None
        if isinstance(entry.node, Map):
            entry = entry.node.get(key)
        elif isinstance(entry.node, Opaque) and entry.node.options:
            found = [lookup(option, key) for option in entry.node.options]
            if not any(found):
                return None
            options = tuple(each.node if each else None for each in found)
            entry = Entry(entry.at, Opaque(entry.node.at, entry.node.needs, options))
        else:
            return Entry(entry.at, Opaque(entry.node.at, unknown(entry.node).needs))
    return entry


def agreed(node: Node | None, read: Callable[[Node | None], Value[T]]) -> Value[T]:
    """`read` of a node, which may be one of several as long as they all read the same."""
    if not (isinstance(node, Opaque) and node.options):
        return read(node)
    values = [agreed(option, read) for option in node.options]
    bare = [value.value if isinstance(value, Known) else value for value in values]
    return values[0] if all(each == bare[0] for each in bare) else unknown(node)


def value(entry: Entry | None, convert: Callable[[object], T | None]) -> Value[T]:
    """`convert` gives None for a scalar of the wrong kind, which is then not known."""
    if entry is None:
        return ABSENT

    def read(node: Node | None) -> Value[T]:
        if node is None or is_none(node):
            return ABSENT
        if text_of(node) == "auto":
            return Auto(entry.at)
        if not isinstance(node, Scalar):
            return unknown(node)
        if (result := convert(node.value)) is None:
            return Unknown(f"a valid value at {node.at or entry.at}")
        return Known(result, entry.at, node.at)

    return agreed(entry.node, read)


def number(raw: object) -> float | None:
    try:
        return float(raw) if isinstance(raw, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def integer(raw: object) -> int | None:
    result = number(raw)
    return int(result) if result is not None and result.is_integer() else None


def flag(raw: object) -> bool | None:
    return _TRUTH.get(str(raw).lower()) if isinstance(raw, int | str) else None


def text(raw: object) -> str | None:
    return raw if isinstance(raw, str) else None


def anything(raw: object) -> object:
    return raw


def data(node: Node) -> object:
    """The node as Python data, or None where it is not known."""
    try:
        return plain(node)
    except ValueError:
        return None


def duplicates(root: Node, reader: Reader) -> list[DuplicateKey]:
    found, seen, pending = [], set(), [("", root)]
    while pending:
        prefix, node = pending.pop()
        if not isinstance(node, Map | Seq) or node in seen:
            continue
        seen.add(node)
        for key, first, last in node.duplicates if isinstance(node, Map) else ():
            differs = not _same(first.node, last.node, 8)
            found.append(DuplicateKey(prefix + key, first.at, last.at, differs, reader))
        pending += [(f"{prefix}{key}.", entry.node) for key, entry in node.entries()]
    return found


def _same(one: Node, other: Node, depth: int) -> bool:
    if isinstance(one, Scalar) and isinstance(other, Scalar):
        return one.value == other.value
    if one is other or not (isinstance(one, Map | Seq) and isinstance(other, Map | Seq) and depth):
        return one is other
    return one.slots.keys() == other.slots.keys() and all(
        _same(entry.node, other.slots[key].node, depth - 1) for key, entry in one.entries()
    )
