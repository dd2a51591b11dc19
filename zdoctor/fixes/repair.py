"""Corrects syntax errors that have only one possible interpretation."""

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
from zdoctor.parsers.tree import NotAnalyzed, Unparsable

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
    """Return the file with its encoding or syntax corrected, or raise `CannotFix`."""
    try:
        if wide_encoding(data):
            return decode(data).encode()
        source = Source.from_bytes(data)
    except UnicodeError:
        raise CannotFix("the file's encoding could not be determined") from None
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
        cause = f"line {error.at.line} has a syntax error that cannot be corrected automatically"
        raise CannotFix(cause) from None
    except NotAnalyzed as reason:
        raise CannotFix(f"the file was not read: {reason}") from None
    return source


def _json_corrections(text: str) -> Iterator[_Splice]:
    """Yield splices that correct quotes, commas and Python's True, False and None."""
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
        # Within one line, `1 000` is as likely to be one value as two, so add no comma there.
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
    """Replace tabs and no-break spaces in the indentation with spaces.

    This is done only if every tab width that produces valid YAML also produces the same data.
    """
    if _BLOCK_SCALAR.search(source.text):
        raise CannotFix("the tabs or no-break spaces may be part of a | or > block in the file")
    results_by_data: dict[str, bytes] = {}
    for width in _TAB_WIDTHS if "\t" in source.text else _TAB_WIDTHS[:1]:
        with contextlib.suppress(CannotFix):
            data = _spliced(source, _indentation(source.text, width)).encode()
            results_by_data.setdefault(repr(shape(Document(path, data).item(()))), data)
    if len(results_by_data) > 1:
        raise CannotFix("the file mixes tabs and spaces, so its meaning depends on the tab width")
    if not results_by_data:
        raise CannotFix("the file is still not valid YAML when it is indented with spaces")
    return results_by_data.popitem()[1]


def _indentation(text: str, tab_width: int) -> Iterator[_Splice]:
    for indent in re.finditer(r"^ *[\t\xa0][ \t\xa0]*", text, re.MULTILINE):
        yield *indent.span(), " " * len(indent[0].expandtabs(tab_width))
    for gap in re.finditer(r"^[ \t\xa0-]*[\w.]+:(\xa0)", text, re.MULTILINE):
        yield *gap.span(1), " "
