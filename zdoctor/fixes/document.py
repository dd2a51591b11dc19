"""Edits the keys of a JSON or YAML file, and verifies each edit by parsing the result."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from zdoctor.fixes.formatting import Formatter
from zdoctor.fixes.source import CannotFix, Source
from zdoctor.fixes.spans import ItemSpan, MemberSpan, Spans, find_spans, walk
from zdoctor.model.autofix import Number
from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.tree import NotAnalyzed, Unparsable

# A path to a node has one step per level: the key (None in a list) and the number of equal keys
# before it, which tells duplicates apart.
Step = tuple[str | None, int]
KeyPath = tuple[Step, ...]
# Data in a comparable form: a scalar as JSON text, or a container's kind and its [key, shape] pairs
# in order, with aliases expanded.
Shape = Any
SHARED_NODE = "the value is shared with another key through a YAML anchor"
_UNEDITABLE = "the file's layout does not allow this edit without changing something else"


class Document:
    """An editable JSON or YAML file. An edit that would change other data raises `CannotFix`."""

    def __init__(self, path: str, data: bytes) -> None:
        self.source = Source.from_bytes(data)
        try:
            json.loads(self.source.text)
            self._dialect = "json"
        except (ValueError, RecursionError):
            self._dialect = "pyyaml" if is_yaml(path) else "hjson"
        if (parsed := self._parse(self.source)) is None:
            raise CannotFix(_UNEDITABLE)
        self._spans, self._columns_include_bom = parsed, not is_yaml(path)

    def key_at(self, at: Location) -> KeyPath | None:
        """Return the path of the key that starts at `at`, or None."""
        offset = self._offset(at)
        return next((p for p, m in self._paths() if m.key is not None and m.start == offset), None)

    def section_at(self, at: Location) -> KeyPath | None:
        """Return the path of the mapping that starts at `at`, or None."""
        offset = self._offset(at)
        if offset <= self._spans.root.start:
            return ()
        starts = ((p, m.value) for p, m in self._paths() if m.value.start == offset)
        return next((path for path, item in starts if item.kind == "map"), None)

    def item(self, path: KeyPath) -> ItemSpan:
        item = self._spans.root
        for step in path:
            item = item.members[_index(item, step)].value
        return item

    def child(self, section: KeyPath, key: str) -> KeyPath | None:
        """Return the path of a key written directly in `section`; the last one if it repeats."""
        item = self.item(section)
        if item.target:
            raise CannotFix(SHARED_NODE)
        if item.kind != "map":
            raise CannotFix(f"{section[-1][0] if section else 'the file'} is not a section")
        count = sum(member.key == key for member in item.members)
        return (*section, (key, count - 1)) if count else None

    def inherits(self, section: KeyPath, key: str) -> bool:
        """Return whether a YAML `<<` merge brings `key` into `section`."""
        return any(key in _keys(m.value) for m in self.item(section).members if m.key == "<<")

    def rename(self, path: KeyPath, key: str) -> None:
        section, index = self._parent_and_index(path)

        def expect(pairs: Shape) -> None:
            pairs[index][0] = key

        self._change(self._formatter.rename(section.members[index], key), path[:-1], expect)

    def assign(self, path: KeyPath, value: object) -> None:
        section, index = self._parent_and_index(path)

        def expect(pairs: Shape) -> None:
            pairs[index][1] = shape_of_data(value)

        self._change(self._formatter.assign(section.members[index], value), path[:-1], expect)

    def insert(self, section: KeyPath, keys: list[str], value: object, after: KeyPath = ()) -> None:
        """Insert a value under the nested `keys`, at the end of `section` or `after` a key."""
        self._insert(section, keys, value, shape_of_data(value), after)

    def delete(self, path: KeyPath) -> None:
        """Delete a key and its value, but keep its comments."""
        section, index = self._parent_and_index(path)
        source = self._formatter.delete(section, index, keeps_comments=True)
        self._change(source, path[:-1], lambda pairs: pairs.pop(index))

    def move(self, path: KeyPath, to: KeyPath, keys: list[str]) -> None:
        """Move a value to another section, keeping its spelling and comments where possible."""
        before = self.source, self._spans
        section, index = self._parent_and_index(path)
        member = section.members[index]
        try:
            source_value = self._formatter.source_value(member)
            self._insert(to, keys, source_value, shape(member.value), (), keeps_comments=False)
            source = self._formatter.delete(*self._parent_and_index(path), keeps_comments=False)
            self._change(source, path[:-1], lambda pairs: pairs.pop(index), keeps_comments=False)
            if _comments(*before) != _comments(self.source, self._spans):
                raise CannotFix(_UNEDITABLE)
        except CannotFix:
            self.source, self._spans = before
            if any(each.value.target for each in (member, *walk(member.value))):
                raise CannotFix(SHARED_NODE) from None
            self.insert(to, keys, data_of(member.value))
            self.delete(path)

    def _insert(
        self,
        section: KeyPath,
        keys: list[str],
        value: object,
        expected: Shape,
        after: KeyPath,
        keeps_comments: bool = True,
    ) -> None:
        item = self.item(section)
        index = _index(item, after[-1]) + 1 if after else len(item.members)
        for key in reversed(keys[1:]):
            expected = ["map", [[key, expected]]]
        self._change(
            self._formatter.insert(item, index, keys, value),
            section,
            lambda pairs: pairs.insert(index, [keys[0], expected]),
            keeps_comments,
        )

    def _change(
        self,
        source: Source,
        section: KeyPath,
        expect: Callable[[Shape], object],
        keeps_comments: bool = True,
    ) -> None:
        """Accept `source` as the new text if its data differs only by the intended change.

        `expect` applies that change to the [key, shape] pairs of `section`.
        """
        item = self._spans.root
        whole = part = shape(item)
        for step in section:
            index = _index(item, step)
            item, part = item.members[index].value, part[1][index][1]
        expect(part[1])
        parsed = self._parse(source)
        if parsed is None or shape(parsed.root) != whole:
            has_aliases = any(member.value.target for member in walk(self._spans.root))
            raise CannotFix(SHARED_NODE if has_aliases else _UNEDITABLE)
        if keeps_comments and _comments(source, parsed) != _comments(self.source, self._spans):
            raise CannotFix("the fix would delete a comment")
        self.source, self._spans = source, parsed

    def _parse(self, source: Source) -> Spans | None:
        try:
            parse_as(source.text, "", self._dialect)
            return find_spans(source.text, self._dialect)
        except (Unparsable, NotAnalyzed, yaml.YAMLError, ValueError):
            return None

    @property
    def _formatter(self) -> Formatter:
        return Formatter(self.source, self._spans, self._dialect == "pyyaml")

    def _parent_and_index(self, path: KeyPath) -> tuple[ItemSpan, int]:
        section = self.item(path[:-1])
        return section, _index(section, path[-1])

    def _paths(self) -> Iterator[tuple[KeyPath, MemberSpan]]:
        pending: list[tuple[KeyPath, ItemSpan]] = [((), self._spans.root)]
        for above, item in pending:
            seen: Counter[str | None] = Counter()
            for member in item.members:
                path = (*above, (member.key, seen[member.key]))
                seen[member.key] += 1
                pending.append((path, member.value))
                yield path, member

    def _offset(self, at: Location) -> int:
        above = self.source.text.split("\n")[: at.line - 1]
        bom = len(self.source.bom) if at.line == 1 and self._columns_include_bom else 0
        return sum(map(len, above)) + len(above) + at.column - 1 - bom


def is_yaml(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def shape(item: ItemSpan) -> Shape:
    """Return the `Shape` of a parsed item."""
    item = item.target or item
    if item.kind == "scalar":
        return shape_of_data(item.data)
    return [item.kind, [[member.key, shape(member.value)] for member in item.members]]


def shape_of_data(data: object) -> Shape:
    """Return the `Shape` of Python data."""
    if isinstance(data, dict):
        return ["map", [[key, shape_of_data(each)] for key, each in data.items()]]
    if isinstance(data, list):
        return ["list", [[None, shape_of_data(each)] for each in data]]
    data = float(data) if isinstance(data, Number) else data
    # Hjson reads 1.0 as 1.
    return json.dumps(int(data) if isinstance(data, float) and data.is_integer() else data)


def data_of(item: ItemSpan) -> object:
    """Convert a parsed item to Python data."""
    if item.kind == "map":
        return {member.key: data_of(member.value) for member in item.members}
    if item.kind == "list":
        return [data_of(member.value) for member in item.members]
    return Number(item.data) if isinstance(item.data, float) else item.data


def _index(item: ItemSpan, step: Step) -> int:
    found = [index for index, member in enumerate(item.members) if member.key == step[0]]
    if len(found) <= step[1]:
        raise CannotFix(f"the key {step[0]} is not where the fix expects it")
    return found[step[1]]


def _keys(merged: ItemSpan) -> set[str | None]:
    """Return the keys that the value of a `<<` merge provides."""
    members = (merged.target or merged).members
    deeper = (_keys(member.value) for member in members if member.key in (None, "<<"))
    return {member.key for member in members}.union(*deeper)


def _comments(source: Source, parsed: Spans) -> list[list[str]]:
    return sorted(source.text[start:end].split() for start, end in parsed.comments)
