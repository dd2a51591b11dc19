"""Convert entries of a parsed tree to the model's values: Known, Absent, Auto or Unknown."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from zdoctor.interpreter.python.objects import Class, External, Function, Instance
from zdoctor.model.settings import Section, Settings
from zdoctor.model.settings import flag as flag
from zdoctor.model.settings import integer as integer
from zdoctor.model.settings import number as number
from zdoctor.model.setup import DuplicateKey, Reader
from zdoctor.model.values import ABSENT, Auto, Known, Location, Unknown, Value, all_equal
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    NotAnalyzed,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    Unparsable,
    is_none,
    plain,
    text_of,
)

T = TypeVar("T")

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,17})(\.\d{1,18})?([eE][-+]?\d{1,2})?", re.ASCII)
_SETTINGS_DEPTH = 4
_MAX_SETTINGS = 2_000


def unknown(node: Node) -> Unknown:
    """Return an Unknown that says what is needed to determine the node's value."""
    return Unknown((node if isinstance(node, UnknownNode) else UnknownNode(node.at)).needs)


def lookup(root: Node | None, dotted: str) -> Entry | None:
    """Return the entry at a dotted path, or None if there is certainly no such entry.

    If the path passes through a value that is not known, the returned entry is unknown too.
    """
    entry = Entry(root.at, root) if root else None
    for key in filter(None, dotted.split(".")):
        if entry is None or isinstance(entry.node, Scalar | Seq):
            return None
        if isinstance(entry.node, Map):
            entry = entry.node.get(key)
        elif isinstance(entry.node, UnknownNode) and entry.node.options:
            found = [lookup(option, key) for option in entry.node.options]
            if not any(found):
                return None
            options = tuple(each.node if each else None for each in found)
            entry = Entry(entry.at, UnknownNode(entry.node.at, entry.node.needs, options))
        else:
            return Entry(entry.at, UnknownNode(entry.node.at, unknown(entry.node).needs))
    return entry


def common_value(node: Node | None, read: Callable[[Node | None], Value[T]]) -> Value[T]:
    """Return `read(node)`, also for a node with several possible values that all read the same."""
    if not (isinstance(node, UnknownNode) and node.options):
        return read(node)
    values = [common_value(option, read) for option in node.options]
    return values[0] if all_equal(values) else unknown(node)


def value(entry: Entry | None, convert: Callable[[object], T | None]) -> Value[T]:
    """Read a scalar entry with `convert`.

    `convert` returns None for a scalar of the wrong type, and the result is then Unknown.
    """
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
            return Unknown(
                f"the value at {node.at or entry.at}, which is not of the type that zdoctor expects"
            )
        return Known(result, entry.at, node.at, _overridden(entry, convert))

    return common_value(entry.node, read)


def _overridden(entry: Entry, convert: Callable[[object], object]) -> tuple[Known[object], ...]:
    """Return the values of earlier layers that the entry overrode, latest first."""
    earlier: list[Known[object]] = []
    while entry.lost and len(earlier) < _SETTINGS_DEPTH:
        entry = entry.lost
        if entry.at and isinstance(entry.node, Scalar) and entry.node.value is not None:
            earlier.append(Known(convert(entry.node.value) or entry.node.value, entry.at))
    return tuple(earlier)


def settings(root: Node | None) -> Settings:
    """Flatten a tree into settings with dotted keys. An object is represented by its class name."""
    result = Settings(root.at if root else None)
    pending = [("", root, 0)] if root else []
    for prefix, node, depth in pending:
        if (
            not isinstance(node, Map)
            or depth > _SETTINGS_DEPTH
            or len(result.values) > _MAX_SETTINGS
        ):
            if not isinstance(node, Scalar | Seq):
                result.unseen[prefix] = unknown(node)
            continue
        if more := node.node(MORE):
            result.unseen[prefix] = unknown(more)
        for key, entry in node.entries():
            dotted = f"{prefix}.{key}" if prefix else str(key)
            result.values[dotted] = setting(entry)
            pending.append((dotted, entry.node, depth + 1))
    return result


def setting(entry: Entry | None) -> Value[object]:
    """Read an entry of any type: a scalar, a section, a list or an object."""

    def read(node: Node | None) -> Value[object]:
        assert entry is not None
        if isinstance(node, Map):
            return Known(Section(tuple(str(key) for key, _ in node.entries())), entry.at, node.at)
        if isinstance(node, Seq) and node.exact:
            items = [getattr(item, "value", None) or _name_of(item) for item in node.items[:100]]
            return Known(data(node) or items, entry.at, node.at)
        if node and (name := _name_of(node)):
            return Known(name, entry.at, node.at)
        return value(entry._replace(node=node) if node else None, anything)

    return common_value(entry.node, read) if entry else ABSENT


def _name_of(node: Node) -> str | None:
    is_object = isinstance(node, Instance) and (node.is_constructed or node.name == "partial")
    if is_object or isinstance(node, External | Class | Function):
        return str(getattr(node, "name", "")).rpartition(".")[2]
    return None


def overlay(*layers: Map) -> Map:
    """Merge maps without recursing. A later entry wins, and keeps the one it overrode in `lost`.

    A layer with unknown keys may override anything, so it discards the layers before it.
    """
    result = Map(next((layer.at for layer in layers if layer.at), None))
    for layer in layers:
        if MORE in layer.slots:
            result.slots.clear()
        for key, entry in layer.slots.items():
            result.slots[key] = entry._replace(lost=entry.lost or result.slots.get(key))
    return result


def non_null(entry: Entry | None) -> Entry | None:
    """Return the entry, or None if its value is null."""
    return None if entry is None or is_none(entry.node) else entry


def text(raw: object) -> str | None:
    return raw if isinstance(raw, str) else None


def anything(raw: object) -> object:
    return raw


def data(node: Node) -> object:
    """Return the node as plain Python data, or None if it is not fully known."""
    try:
        return plain(node)
    except ValueError:
        return None


def duplicates(root: Node, reader: Reader) -> list[DuplicateKey]:
    """Return the keys that are set twice in one section, anywhere in the tree."""
    found, seen, pending = [], set(), [("", root)]
    while pending:
        prefix, node = pending.pop()
        if not isinstance(node, Map | Seq) or node in seen:
            continue
        seen.add(node)
        for key, first, last in node.duplicates if isinstance(node, Map) else ():
            differs = not _equal(first.node, last.node, 8)
            found.append(DuplicateKey(prefix + key, first.at, last.at, differs, reader))
        pending += [(f"{prefix}{key}.", entry.node) for key, entry in node.entries()]
    return found


def _equal(one: Node, other: Node, depth: int) -> bool:
    if isinstance(one, Scalar) and isinstance(other, Scalar):
        return one.value == other.value
    if one is other or not (isinstance(one, Map | Seq) and isinstance(other, Map | Seq) and depth):
        return one is other
    return one.slots.keys() == other.slots.keys() and all(
        _equal(entry.node, other.slots[key].node, depth - 1) for key, entry in one.entries()
    )


def typed(word: Node) -> Node:
    """Parse a flag's value as YAML. Every node of the result gets the flag's location."""
    text = text_of(word)
    # Most values are numbers, and handling them here saves the 25 ms import of the YAML parser.
    if text and (found := _NUMBER.fullmatch(text)):
        return Scalar(float(text) if found[1] or found[2] else int(text), word.at)
    try:
        return _with_location(parse_as(text, "", "yaml"), word.at) if text else word
    except (Unparsable, NotAnalyzed):
        return word


def _with_location(node: Node, at: Location | None) -> Node:
    if isinstance(node, Map):
        return Map(at, Slots((k, Entry(at, _with_location(e.node, at))) for k, e in node.entries()))
    if isinstance(node, Seq):
        return Seq(at, [_with_location(item, at) for item in node.items])
    return Scalar(node.value, at) if isinstance(node, Scalar) else node
