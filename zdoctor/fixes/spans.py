"""Finds the start and end offsets of each key, value and comment in JSON or YAML text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import yaml
from hjson import decoder

Span = tuple[int, int]
_STRICT_WORD = re.compile(r"[\w.+-]+")
_JSON_COMMENT = re.compile(r"(?:#|//).*|/\*(?s:.*?)\*/")
_YAML_COMMENT = re.compile(r"(?<![^\s\0,{}\[\]])#.*")
_TYPED = tuple(f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null"))


@dataclass
class ItemSpan:
    """A value and its offsets. A scalar has `data`, and a container has `members`."""

    kind: Literal["map", "list", "scalar"]
    start: int
    end: int
    data: object = None
    members: list[MemberSpan] = field(default_factory=list)
    # True for YAML block style, which uses indentation instead of brackets.
    is_block: bool = False
    # For a YAML alias, the anchored item. The members belong to that item, not to the alias.
    target: ItemSpan | None = None


class MemberSpan(NamedTuple):
    """A key and its value in a mapping, or one item of a list."""

    # None in a list.
    key: str | None
    start: int
    key_end: int
    value: ItemSpan


class Spans(NamedTuple):
    """The spans of a whole file."""

    root: ItemSpan
    comments: list[Span]
    # The text with each key, scalar and comment blanked out, which leaves its punctuation.
    skeleton: str


def walk(item: ItemSpan) -> Iterator[MemberSpan]:
    for member in item.members:
        yield member
        yield from walk(member.value)


def find_spans(text: str, dialect: str) -> Spans:
    """Return the spans of a text that `parse_as` has already accepted in this dialect."""
    is_yaml = dialect == "pyyaml"
    root = _Yaml(text).read() if is_yaml else _Json(text, dialect == "json").read()
    masked = list(text)
    for member in walk(root):
        is_leaf = member.value.kind == "scalar" or member.value.target
        value = (member.value.start, member.value.end) if is_leaf else (0, 0)
        for start, end in ((member.start, member.key_end), value):
            masked[start:end] = "\0" * (end - start)
    pattern = _YAML_COMMENT if is_yaml else _JSON_COMMENT
    comments = [found.span() for found in pattern.finditer("".join(masked))]
    for start, end in comments:
        masked[start:end] = " " * (end - start)
    return Spans(root, comments, "".join(masked))


class _Json:
    """Finds spans by calling Hjson's scanners in the same order as its parser does."""

    def __init__(self, text: str, is_strict: bool) -> None:
        self._text, self._is_strict, self._context = text, is_strict, decoder.HjsonDecoder()

    def read(self) -> ItemSpan:
        character, start = decoder.getNext(self._text, 0)
        if character in ("{", "["):
            return self._value(start)
        return self._members(ItemSpan("map", start, start), start, "")

    def _value(self, start: int) -> ItemSpan:
        text, character = self._text, self._text[start]
        if character in "{[":
            item = ItemSpan("map" if character == "{" else "list", start, start)
            return self._members(item, start + 1, "}" if character == "{" else "]")
        if text.startswith("'''", start):
            data, end = decoder.mlscanstring(text, start)
        elif character in "\"'":
            data, end = decoder.scanstring(text, start + 1)
        elif self._is_strict and (word := _STRICT_WORD.match(text, start)):
            data, end = json.loads(word[0]), word.end()
        else:
            data, end = decoder.scantfnns(self._context, text, start)
        return ItemSpan("scalar", start, start + len(text[start:end].rstrip()), data)

    def _members(self, item: ItemSpan, cursor: int, closing: str) -> ItemSpan:
        text = self._text
        character, cursor = decoder.getNext(text, cursor)
        while character != closing:
            key, start, key_end = None, cursor, cursor
            if item.kind == "map":
                key, cursor = decoder.scanKeyName(text, start)
                key_end = start + len(text[start:cursor].rstrip())
                _, colon = decoder.getNext(text, cursor)
                _, cursor = decoder.getNext(text, colon + 1)
            value = self._value(cursor)
            item.members.append(MemberSpan(key, start, key_end, value))
            character, cursor = decoder.getNext(text, value.end)
            if character == ",":
                character, cursor = decoder.getNext(text, cursor + 1)
        item.end = cursor + len(closing)
        return item


class _Yaml:
    """Finds spans from PyYAML's parser events."""

    def __init__(self, text: str) -> None:
        # Use the pure-Python parser, whose offsets count characters. Those of libyaml may count
        # bytes.
        self._text, self._loader = text, yaml.SafeLoader("")
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self._anchors: dict[str, ItemSpan] = {}

    def read(self) -> ItemSpan:
        nodes = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        return next(map(self._item, nodes), ItemSpan("scalar", 0, 0))

    def _item(self, event: Any) -> ItemSpan:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            target = self._anchors[str(event.anchor)]
            return ItemSpan(target.kind, start, end, target=target)
        if isinstance(event, yaml.ScalarEvent):
            end = start + len(self._text[start:end].rstrip())
            item = ItemSpan("scalar", start, end, self._data(event))
        else:
            is_map = isinstance(event, yaml.MappingStartEvent)
            item = ItemSpan("map" if is_map else "list", start, end, is_block=not event.flow_style)
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                first = self._item(inner)
                if is_map:
                    key, value = str((first.target or first).data), self._item(next(self._events))
                    item.members.append(MemberSpan(key, first.start, first.end, value))
                else:
                    item.members.append(MemberSpan(None, first.start, first.start, first))
            closed: Any = inner.end_mark
            item.end = item.members[-1].value.end if item.is_block else closed.index
        if event.anchor:
            self._anchors[event.anchor] = item
        return item

    def _data(self, event: Any) -> object:
        tag = event.tag or self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)
        if tag not in _TYPED:
            return event.value
        return self._loader.construct_document(yaml.ScalarNode(tag, event.value))
