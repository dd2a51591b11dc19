"""Parses YAML into trees from PyYAML's event stream, so that nesting and aliases can be limited."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MAX_DEPTH,
    MAX_NODES,
    Entry,
    Map,
    Node,
    NotAnalyzed,
    Scalar,
    Seq,
    Unparsable,
)

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_COLLECTION_TAGS = {None, "!", *(_TAG + name for name in ("map", "seq", "set", "omap", "pairs"))}
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+")
_MERGE = object()
_SPACE_LOOKALIKES = {"\t": "a tab", "\xa0": "a no-break space"}


def parse_yaml(text: str, path: str, exponents: bool = True) -> Node:
    """Parse a YAML document.

    With `exponents`, `1e-4` is a number, as in LightningCLI. Without it, `1e-4` is a string, as in
    plain PyYAML.
    """
    try:
        return _Reader(text, path, exponents).read()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        at = Location(path, mark.line + 1, mark.column + 1) if mark else Location(path)
        cause = " ".join(part for part in (error.problem, error.context) if part)
        # The parser may report the error on the line after the offending character.
        nearby = "".join(text.split("\n")[max(at.line - 2, 0) : at.line])
        for character, name in _SPACE_LOOKALIKES.items():
            if character in nearby:
                cause, fix = f"{cause}, near {name}", f"use spaces instead of {name}"
                raise Unparsable(at, f"not valid YAML: {cause}", fix) from None
        raise Unparsable(at, f"not valid YAML: {cause}") from None
    except yaml.reader.ReaderError as error:
        at = Location(path, text.encode()[: error.position].count(b"\n") + 1)
        raise Unparsable(at, f"not valid YAML: {error.reason}") from None


class _Anchor(NamedTuple):
    """An anchored node, with its number of values and its levels once aliases are expanded."""

    node: Node
    size: int
    height: int


class _Reader:
    """Builds nodes from parser events, and resolves anchors, aliases and `<<` merges."""

    def __init__(self, text: str, path: str, exponents: bool) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._path, self._exponents = path, exponents
        self._scalars = yaml.SafeLoader("")
        # An anchor is None while its node is still open.
        self._anchors: dict[str, _Anchor | None] = {}
        self._size = 0
        # The deepest level that the open node has reached.
        self._deepest = 0

    def read(self) -> Node:
        root: Node | None = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                if root is not None:
                    cause = "not a single YAML document: a second one starts here"
                    raise Unparsable(self._at(event), cause, "keep one document in the file")
                root = self._node(next(self._events), 0)
        return root or Scalar(None, Location(self._path))

    def _node(self, event: Any, depth: int) -> Node:
        at, size_before, deepest_before = self._at(event), self._size, self._deepest
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), at, depth)
        self._deepest = 0
        self._reach(depth)
        if event.anchor in self._anchors:
            cause = f"not valid YAML: the anchor &{event.anchor} is defined twice"
            raise Unparsable(at, cause, "give each anchor its own name")
        if event.anchor:
            self._anchors[event.anchor] = None
        self._count_nodes(1)
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(self._scalar(event, at), at)
        elif event.tag not in _COLLECTION_TAGS:
            raise Unparsable(
                at, f"not safe YAML: the tag {event.tag} is not allowed", "remove the tag"
            )
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Seq(at, list(self._children(depth)))
        else:
            node = self._mapping(at, depth)
        if event.anchor:
            size, height = self._size - size_before, self._deepest - depth
            self._anchors[event.anchor] = _Anchor(node, size, height)
        self._reach(deepest_before)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _alias(self, name: str, at: Location, depth: int) -> Node:
        if name not in self._anchors:
            raise Unparsable(
                at, f"not valid YAML: the alias *{name} has no anchor &{name} before it"
            )
        if (target := self._anchors[name]) is None:
            raise NotAnalyzed(f"the alias *{name} on line {at.line} is inside its own anchor")
        self._count_nodes(target.size)
        self._reach(depth + target.height)
        return target.node

    def _mapping(self, at: Location, depth: int) -> Map:
        node, merged = Map(at), []
        children = self._children(depth)
        for key in children:
            value = next(children)
            if not isinstance(key, Scalar):
                raise Unparsable(key.at or at, "not valid YAML: a key is a list or a mapping")
            if key.value is _MERGE:
                merged += value.items if isinstance(value, Seq) else [value]
            else:
                node.add(key.value, Entry(key.at, value))
        for source in merged:
            if not isinstance(source, Map):
                raise Unparsable(source.at or at, "not valid YAML: << can only merge mappings")
            for name, entry in source.entries():
                node.slots.setdefault(name, entry)
        return node

    def _scalar(self, event: Any, at: Location) -> object:
        tag = event.tag
        if tag in (None, "!"):
            tag = self._scalars.resolve(yaml.ScalarNode, event.value, event.implicit)
            if self._exponents and event.implicit[0] and _EXPONENT.fullmatch(event.value):
                tag = _TAG + "float"
        if tag == _TAG + "merge":
            return _MERGE
        if tag in (_TAG + "str", _TAG + "timestamp", _TAG + "value"):
            return event.value
        if len(event.value) > 4000:
            raise NotAnalyzed(f"the value on line {at.line} is longer than 4,000 characters")
        try:
            scalar = yaml.ScalarNode(tag, event.value, event.start_mark)
            value = self._scalars.construct_document(scalar)
            hash(value)
        except (ValueError, KeyError, IndexError, TypeError, OverflowError):
            cause = f"not valid YAML: {event.value!r} is not a valid {tag.removeprefix(_TAG)}"
            raise Unparsable(at, cause) from None
        return value

    def _reach(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels")
        self._deepest = max(self._deepest, depth)

    def _count_nodes(self, nodes: int) -> None:
        self._size += nodes
        if self._size > MAX_NODES:
            raise NotAnalyzed(f"it has more than {MAX_NODES:,} values once aliases are expanded")

    def _at(self, event: Any) -> Location:
        return Location(self._path, event.start_mark.line + 1, event.start_mark.column + 1)
