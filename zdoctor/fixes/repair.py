"""Corrects the slips of syntax that can be read in only one way."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from itertools import pairwise

from zdoctor.fixes.document import is_yaml
from zdoctor.fixes.source import Declined, Source
from zdoctor.syntax.dialects import parse_as
from zdoctor.syntax.tree import Refused, Unparsable

_Splice = tuple[int, int, str]
_TOKEN = re.compile(
    r"""(?P<comment>(?://|\#).*|/\*(?s:.*?)\*/)
    |(?P<string>"(?:[^"\\\n]|\\.)*"|'[^'"\\\n]*')
    |(?P<word>[\w.+-]+)
    |(?P<sign>\S)""",
    re.VERBOSE,
)
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_BLOCK_SCALAR = re.compile(r"(?<!\S)[|>][-+\d]*[ \t]*(#.*)?$", re.MULTILINE)


def repaired(path: str, data: bytes, drops_comments: bool) -> bytes:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").encode()
        source = Source.of(data.decode())
    except UnicodeError:
        raise Declined("its encoding is not known") from None
    if is_yaml(path):
        return _require(_spliced(source, _indentation(source.text)), "yaml").encode()
    source = _spliced(source._replace(mark=""), _slips(source.text))
    strict = _require(_spliced(source, _without_comments(source)), "json")
    return (strict if drops_comments else source).encode()


def _spliced(source: Source, splices: Iterator[_Splice]) -> Source:
    for start, end, new in sorted(splices, reverse=True):
        source = source.splice(start, end, new)
    return source


def _require(source: Source, dialect: str) -> Source:
    try:
        parse_as(source.text, "", dialect)
    except Unparsable as error:
        raise Declined(f"line {error.at.line} has a fault that is no mere slip") from None
    except Refused as reason:
        raise Declined(str(reason)) from None
    return source


def _slips(text: str) -> Iterator[_Splice]:
    tokens = [token for token in _TOKEN.finditer(text) if token.lastgroup != "comment"]
    for token, following in pairwise(tokens):
        word, start, end = token[0], *token.span()
        is_text = token.lastgroup == "string"
        if is_text and word.startswith("'"):
            yield start, end, f'"{word[1:-1]}"'
        elif token.lastgroup == "word" and following[0] == ":":
            yield start, end, json.dumps(word, ensure_ascii=False)
        elif word in _PYTHONS:
            yield start, end, _PYTHONS[word]
        elif word == "," and following[0] in "}]":
            yield start, end, ""
        ends_value = token.lastgroup != "sign" or word in "}]"
        starts_value = following.lastgroup != "sign" or following[0] in "{["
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


def _indentation(text: str) -> Iterator[_Splice]:
    """Tabs and no-break spaces where YAML wants spaces."""
    if _BLOCK_SCALAR.search(text):
        raise Declined("a block of text in it may hold those characters on purpose")
    indents = list(re.finditer(r"^[ \t\xa0]+(?=[^\s#])", text, re.MULTILINE))
    used = set("".join(indent[0] for indent in indents))
    if "\t" in used and len(used) > 1:
        raise Declined("it is indented with both tabs and spaces, so a tab's depth is not known")
    for indent in indents:
        yield *indent.span(), indent[0].replace("\t", "  ").replace("\xa0", " ")
    for gap in re.finditer(r"^[\s-]*[\w.]+:(\xa0)", text, re.MULTILINE):
        yield *gap.span(1), " "
