"""Parses Hjson into a tree, with locations from hooks in the `hjson` package's parser."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from hjson import decoder

from zdoctor.model.values import Location
from zdoctor.parsers.tree import MAX_DEPTH, Entry, Map, Node, Scalar, Seq, Unparsable

_Scan = Callable[[str, int], tuple[Any, int]]


class HjsonReader:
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
