"""Parses JSON and Hjson into trees.

The parsers that the frameworks use (`json` and `hjson`) decide what is valid. Nearly every config
is plain JSON, whose locations are found here, because importing `hjson` takes a tenth of a check.
"""

from __future__ import annotations

import json
import math
import re

from zdoctor.model.values import Location
from zdoctor.parsers.tree import MAX_DEPTH, Entry, Map, Node, NotAnalyzed, Scalar, Seq, Unparsable

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[^\s,:\[\]{}]+|[\[\]{}\n]')
_BARE_KEY = r"\w+\s*:"


def parse_json(text: str, path: str, strict: bool) -> Node:
    """Parse as `json.load` does if `strict`, and otherwise as Hjson, as DeepSpeed does."""
    try:
        try:
            _require_strict(text, path)
            return _locate(text, path, strict)
        except Unparsable:
            if strict:
                raise
        from zdoctor.parsers.hjson_tree import HjsonReader

        return HjsonReader(text, path).read()
    except RecursionError:
        raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels") from None


def _locate(text: str, path: str, strict: bool) -> Node:
    """Build the tree of a text that `json.loads` accepts."""
    root = Seq(None)
    containers: list[Map | Seq] = [root]
    key: tuple[str, Location] | None = None
    line, line_start = 1, 0
    for found in _TOKEN.finditer(text):
        token, parent = found[0], containers[-1]
        at = Location(path, line, found.start() - line_start + 1)
        if token == "\n":
            line, line_start = line + 1, found.end()
        elif token in "]}":
            containers.pop()
        elif isinstance(parent, Map) and key is None:
            key = json.loads(token), at
        else:
            node = (
                Map(at) if token == "{" else Seq(at) if token == "[" else _scalar(token, at, strict)
            )
            if isinstance(parent, Map) and key:
                parent.add(key[0], Entry(key[1], node))
            else:
                parent.slots[len(parent.slots)] = Entry(at, node)
            key = None
            if isinstance(node, Map | Seq):
                containers.append(node)
                if len(containers) > MAX_DEPTH + 1:
                    raise RecursionError
    return root.items[0]


def _scalar(token: str, at: Location, strict: bool) -> Scalar:
    value = json.loads(token)
    if isinstance(value, float) and not math.isfinite(value):
        if not strict:
            raise Unparsable(at, "a number that Hjson reads differently")
        # No rule can compute with such a number, so it stands as a text that is no number.
        return Scalar(token[:-2], at)
    # Hjson reads a whole number as an integer, however it is written.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e10
    return Scalar(int(value) if is_whole else value, at)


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
        elif after.startswith("'") or (before.endswith(("{", ",")) and re.match(_BARE_KEY, after)):
            cause, fix = "a key or string is not in double quotes", "put it in double quotes"
        elif "',' delimiter" in cause and after.startswith('"'):
            cause, fix = "a comma is missing before this key or value", "add the comma"
        raise Unparsable(at, f"not strict JSON: {cause}", fix) from None
    except ValueError as error:
        raise Unparsable(Location(path), f"not strict JSON: {error}") from None
