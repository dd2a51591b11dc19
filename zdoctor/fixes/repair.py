"""Corrects the slips of syntax that can be read in only one way."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import pairwise

from zdoctor.fixes.document import Document, is_yaml, shape
from zdoctor.fixes.source import CannotFix, Source
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.encoding import decode, wide_encoding
from zdoctor.parsers.tree import Refused, Unparsable

_Splice = tuple[int, int, str]
_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#).*|/\*(?s:.*?)\*/)
    |(?P<string>"(?:[^"\\\n]|\\.)*"|'[^'"\\\n]*')
    |(?P<word>[\w.+-]+)
    |(?P<punctuation>\S)""",
    re.VERBOSE,
)
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_TAB_WIDTHS = (2, 4, 8, 1, 3, 6, 10, 12)
_BLOCK_SCALAR = re.compile(r"(?<!\S)[|>][-+\d]*[ \t]*(#.*)?$", re.MULTILINE)


def repair_syntax(path: str, data: bytes, drops_comments: bool) -> bytes:
    try:
        if wide_encoding(data):
            return decode(data).encode()
        source = Source.from_bytes(data)
    except UnicodeError:
        raise CannotFix("its encoding is not known") from None
    if is_yaml(path):
        return _repair_yaml(path, source)
    source = _spliced(source._replace(bom=""), _json_corrections(source.text))
    strict = _require_json(_spliced(source, _without_comments(source)))
    return (strict if drops_comments else source).encode()


def _spliced(source: Source, splices: Iterator[_Splice]) -> Source:
    for start, end, new in sorted(splices, reverse=True):
        source = source.splice(start, end, new)
    return source


def _require_json(source: Source) -> Source:
    try:
        parse_as(source.text, "", "json")
    except Unparsable as error:
        raise CannotFix(f"line {error.at.line} has a fault that is no mere slip") from None
    except Refused as reason:
        raise CannotFix(str(reason)) from None
    return source


def _json_corrections(text: str) -> Iterator[_Splice]:
    tokens = [token for token in _TOKEN.finditer(text) if token.lastgroup != "comment"]
    for token, following in pairwise(tokens):
        word, start, end = token[0], *token.span()
        is_text = token.lastgroup == "string"
        if is_text and word.startswith("'"):
            yield start, end, f'"{word[1:-1]}"'
        elif token.lastgroup == "word" and following[0] == ":":
            yield start, end, json.dumps(word, ensure_ascii=False)
        elif word in _PYTHON_LITERALS:
            yield start, end, _PYTHON_LITERALS[word]
        elif word == "," and following[0] in "}]":
            yield start, end, ""
        ends_value = token.lastgroup != "punctuation" or word in "}]"
        starts_value = following.lastgroup != "punctuation" or following[0] in "{["
        # Within a line, `1 000` is as likely one value as two.
        if ends_value and starts_value and (is_text or "\n" in text[end : following.start()]):
            yield end, end, ","


def _without_comments(source: Source) -> Iterator[_Splice]:
    done = 0
    for token in _TOKEN.finditer(source.text):
        if token.lastgroup == "comment":
            start, end = token.span()
            before = source.before(start)
            start -= len(before) - len(before.rstrip())
            if not before.strip() and not source.text[end : source.line_end(end)].strip():
                end = min(source.line_end(end) + 1, len(source.text))
            yield max(start, done), end, ""
            done = end


def _repair_yaml(path: str, source: Source) -> bytes:
    """Tabs become spaces if every width of a tab that gives valid YAML gives the same data."""
    if _BLOCK_SCALAR.search(source.text):
        raise CannotFix("a block of text in it may hold those characters on purpose")
    results_by_data: dict[str, bytes] = {}
    for width in _TAB_WIDTHS if "\t" in source.text else _TAB_WIDTHS[:1]:
        with contextlib.suppress(CannotFix):
            data = _spliced(source, _indentation(source.text, width)).encode()
            results_by_data.setdefault(repr(shape(Document(path, data).item(()))), data)
    if len(results_by_data) > 1:
        raise CannotFix("it is indented with both tabs and spaces, so a tab's depth is not known")
    if not results_by_data:
        raise CannotFix("it is not valid with spaces either")
    return results_by_data.popitem()[1]


def _indentation(text: str, tab_width: int) -> Iterator[_Splice]:
    for indent in re.finditer(r"^ *[\t\xa0][ \t\xa0]*", text, re.MULTILINE):
        yield *indent.span(), " " * len(indent[0].expandtabs(tab_width))
    for gap in re.finditer(r"^[ \t\xa0-]*[\w.]+:(\xa0)", text, re.MULTILINE):
        yield *gap.span(1), " "
