"""Parses JSON and Hjson into trees.

The parsers that the frameworks use (`json` and `hjson`) decide what is valid. Locations always come
from hooks in the Hjson parser.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from hjson import decoder

from zdoctor.model.values import Location
from zdoctor.parsers.tree import MAX_DEPTH, Entry, Map, Node, NotAnalyzed, Scalar, Seq, Unparsable

_Scan = Callable[[str, int], tuple[Any, int]]
# Python's json module accepts NaN, Infinity and overflowing exponents, but Hjson does not. They are
# replaced by strings of the same length, so that locations stay correct.
_NOT_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|(NaN|-?Infinity|-?[\d.]+[eE]\+?\d{3,})|[\d.]+')
_BARE_KEY = re.compile(r"\w+\s*:")


def parse_json(text: str, path: str, strict: bool) -> Node:
    """Parse as `json.load` does if `strict`, and otherwise as Hjson, as DeepSpeed does."""
    try:
        if strict:
            _require_strict(text, path)
            text = _NOT_FINITE.sub(lambda m: f'"{m[1][:-2]}"' if m[1] else m[0], text)
        return _Reader(text, path).read()
    except RecursionError:
        raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels") from None


def _require_strict(text: str, path: str) -> None:
    """Raise `Unparsable` if `json.loads` rejects the text, naming the mistake if it is common."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        at, cause, fix = Location(path, error.lineno, error.colno), error.msg, "correct the syntax"
        before, after = text[: error.pos].rstrip(), text[error.pos :]
        if text.startswith("\ufeff"):
            cause, fix = "it starts with a byte-order mark", "save it as UTF-8 without one"
        elif after.startswith(("//", "/*", "#")):
            cause, fix = "it has a comment", "remove the comment"
        elif "trailing comma" in cause or (before.endswith(",") and after.startswith(("}", "]"))):
            comma = error.pos if after.startswith(",") else len(before) - 1
            at = Location(path, text.count("\n", 0, comma) + 1, comma - text.rfind("\n", 0, comma))
            cause, fix = "it has a trailing comma", "remove the comma"
        elif after.startswith(("True", "False", "None")):
            cause, fix = "it has Python's True, False or None", "write true, false and null"
        elif after.startswith("'") or (before.endswith(("{", ",")) and _BARE_KEY.match(after)):
            cause, fix = "a key or string is not in double quotes", "put it in double quotes"
        elif "',' delimiter" in cause and after.startswith('"'):
            cause, fix = "a comma is missing before this key or value", "add the comma"
        raise Unparsable(at, f"not strict JSON: {cause}", fix) from None
    except ValueError as error:
        raise Unparsable(Location(path), f"not strict JSON: {error}") from None


class _Reader:
    """Builds nodes by hooking the object and array callbacks of the Hjson decoder."""

    def __init__(self, text: str, path: str) -> None:
        self._text, self._path = text, path
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._depth = 0

    def read(self) -> Node:
        parser = decoder.HjsonDecoder()
        parser.parse_object, parser.parse_array = self._object, self._array
        parser.scan_once, parser.scan_object_once = decoder.make_scanner(parser)
        try:
            root = parser.decode(self._text)
        except decoder.HjsonDecodeError as error:
            cause = error.msg.replace(" %r", "").removesuffix(" at").removesuffix(" starting")
            if cause == "Bad key name (eof)":
                cause = "the file ends inside an object"
            raise Unparsable(self._at(error.pos), f"not valid JSON or Hjson: {cause}") from None
        except (IndexError, OverflowError, ValueError):
            cause = (
                "not valid JSON or Hjson: it has an unclosed comment or string, or a huge number"
            )
            raise Unparsable(Location(self._path), cause) from None
        return Map(self._at(0)) if isinstance(root, dict) else self._node(root, 0)

    def _object(
        self, state: tuple[str, int], encoding: str, strict: bool, scan: _Scan, *rest: Any
    ) -> tuple[Node, int]:
        ends: list[int] = []
        pairs, end = self._nested(
            lambda: decoder.JSONObject(
                state, encoding, strict, self._recording_ends(scan, ends), None, list, *rest[2:]
            )
        )
        node, cursor = Map(self._at(max(state[1] - 1, 0))), state[1]
        for (key, value), value_end in zip(pairs, ends, strict=True):
            character, cursor = decoder.getNext(self._text, cursor)
            if character == ",":
                _, cursor = decoder.getNext(self._text, cursor + 1)
            node.add(key, Entry(self._at(cursor), value))
            cursor = value_end
        return node, end

    def _array(self, state: tuple[str, int], scan: _Scan) -> tuple[Node, int]:
        items, end = self._nested(lambda: decoder.JSONArray(state, self._recording_ends(scan, [])))
        return Seq(self._at(state[1] - 1), items), end

    def _nested(self, parse: Callable[[], tuple[Any, int]]) -> tuple[Any, int]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError
        try:
            return parse()
        finally:
            self._depth -= 1

    def _recording_ends(self, scan: _Scan, ends: list[int]) -> _Scan:
        """Wrap a value scanner so that it returns nodes and appends their end offsets to `ends`."""

        def scan_value(text: str, start: int) -> tuple[Node, int]:
            value, end = scan(text, start)
            ends.append(end)
            return self._node(value, start), end

        return scan_value

    def _node(self, value: object, start: int) -> Node:
        return value if isinstance(value, Node) else Scalar(value, self._at(start))

    def _at(self, offset: int) -> Location:
        line = bisect_right(self._line_starts, offset)
        return Location(self._path, line, offset - self._line_starts[line - 1] + 1)
