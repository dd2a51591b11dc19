"""Builds edited text in the style of the surrounding lines. `document` verifies the result."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

import yaml

from zdoctor.fixes.source import Source
from zdoctor.fixes.spans import ItemSpan, MemberSpan, Span, Spans, walk
from zdoctor.model.autofix import Number

_BARE = re.compile(r"[A-Za-z0-9][\w./+-]*", re.ASCII)
_NUMBER = re.compile(r"[\d._]+e[-+]?\d+", re.IGNORECASE)
_ANCHOR = re.compile(r"&\S+[ \t]+")


class SourceValue(NamedTuple):
    """A value that is being moved, as its original text from the end of its key onwards."""

    text: str
    # The indentation of the line that holds the key.
    indent: str
    comment: str


class Formatter:
    """Returns the new source for one edit, matching the file's quotes, commas and indentation."""

    def __init__(self, source: Source, spans: Spans, is_yaml: bool) -> None:
        self._source, self._text, self._is_yaml = source, source.text, is_yaml
        self._root, self._comments, self._skeleton = spans

    def rename(self, member: MemberSpan, key: str) -> Source:
        return self._source.splice(member.start, member.key_end, self._key(key, member))

    def assign(self, member: MemberSpan, value: object) -> Source:
        old = member.value
        if old.is_block or old.start == old.end:
            return self._source.splice(member.key_end, old.end, f": {self._inline(value, member)}")
        anchor = _ANCHOR.match(self._text, old.start) if self._is_yaml else None
        start = anchor.end() if anchor else old.start
        new = self._inline(value, member, self._text[start])
        # Hjson treats a comma after an unquoted string as part of that string.
        has_comma = self._runs_to_line_end(old) and self._text[old.end - 1] == ","
        return self._source.splice(start, old.end, new + "," * has_comma)

    def source_value(self, member: MemberSpan) -> SourceValue:
        """Return the member's value as it is written, with its trailing comment."""
        end = self._source.line_end(member.value.end)
        after = self._comments_in(member.value.end, end) if self._ends_line(member) else []
        comment = self._text[after[0][0] : after[-1][1]] if after else ""
        text = self._text[member.key_end : member.value.end]
        return SourceValue(text, self._indent(member), comment)

    def insert(self, section: ItemSpan, index: int, keys: list[str], value: object) -> Source:
        """Insert `value` under the nested `keys`, after the first `index` members of `section`."""
        source, comment = self._source, value.comment if isinstance(value, SourceValue) else ""
        if not section.members:
            like = next(walk(self._root), None)
            new = self._member(keys, value, like, None, False)
            return source.splice(section.end - 1, section.end - 1, new)
        last = section.members[index - 1]
        end, indent = last.value.end, self._indent(last)
        if section.is_block:
            new = self._member(keys, value, last, indent, True)
            at = source.line_end(end)
            return source.splice(at, at, f"\n{indent}{new}{comment and '  ' + comment}")
        if source.before(last.start).strip() or not self._ends_line(last):
            return source.splice(end, end, f", {self._member(keys, value, last, None, False)}")
        has_comma = self._comma_after(last) is not None
        new = self._member(keys, value, last, indent, False) + "," * has_comma
        at = self._end_of_comments(end)
        source = source.splice(at, at, f"\n{indent}{new}{comment and '  ' + comment}")
        return source.splice(end, end, "," * (not has_comma and self._needs_comma(section, last)))

    def delete(self, section: ItemSpan, index: int, keeps_comments: bool) -> Source:
        """Delete the member at `index`, with its comma and any line that it leaves empty."""
        member, source = section.members[index], self._source
        start, end = member.start, member.value.end
        comma = None if section.is_block else self._comma_after(member)
        if comma is not None and self._text[end:comma].strip(" \t"):
            source = source.splice(comma, comma + 1, "")
        elif comma is not None:
            end = comma + 1
        ends_line, indent = self._ends_line(member), self._indent(member)
        if ends_line and not self._skeleton[end : self._end_of_comments(end)].strip():
            end = self._end_of_comments(end)
        kept = [self._text[a:b] for a, b in self._comments_in(start, end) if keeps_comments]
        is_first_on_line = not source.before(start).strip()

        if section.is_block and len(section.members) == 1:
            # A block section with no members would parse as null, so write `{}`.
            colon = re.search(r":\s+\Z", self._text[:start])
            start, new = (colon.start(), ": {}") if colon and not kept else (start, "{}")
            return source.splice(start, end, f"\n{indent}".join([*kept, new]))
        if kept:
            source = source.splice(start, end, f"\n{indent}".join(kept + [""] * (not ends_line)))
        elif is_first_on_line and ends_line:
            start = source.line_start(start)
            is_last = end == len(source.text)
            source = source.splice(max(start - is_last, 0), end + (not is_last), "")
        elif section.is_block and not self._text[end : section.members[index + 1].start].strip():
            source = source.splice(start, section.members[index + 1].start, "")
        elif ends_line or comma is None:
            source = source.splice(len(self._text[:start].rstrip(" \t")), end, "")
        else:
            source = source.splice(start, len(source.text) - len(source.text[end:].lstrip(" ")), "")

        is_last = index > 0 and index == len(section.members) - 1 and not section.is_block
        before = self._comma_after(section.members[index - 1]) if is_last else None
        return source if before is None or comma else source.splice(before, before + 1, "")

    def _member(
        self,
        keys: list[str],
        value: object,
        like: MemberSpan | None,
        indent: str | None,
        block: bool,
    ) -> str:
        """Format a new member in the style of `like`. If `indent` is None, use a single line."""
        key, *inner = keys
        name = self._key(key, like)
        if inner and indent is None:
            return f"{name}: {{{self._member(inner, value, like, None, False)}}}"
        if inner:
            deeper = f"{indent}{self._indent_step()}"
            body = f"\n{deeper}{self._member(inner, value, like, deeper, block)}"
            return f"{name}:{body}" if block else f"{name}: {{{body}\n{indent}}}"
        if not isinstance(value, SourceValue):
            return f"{name}: {self._inline(value, like)}"
        margin = value.indent if indent is None else indent
        return name + re.sub(f"\n{value.indent}(?=.)", lambda _: f"\n{margin}", value.text)

    def _key(self, key: str, like: MemberSpan | None) -> str:
        quote = self._text[like.start] if like else "" if self._is_yaml else '"'
        return _string(key, quote)

    def _inline(self, value: object, like: MemberSpan | None, quote: str = "") -> str:
        """Format a value on one line.

        A string is quoted like the one that it replaces, and is always quoted next to quoted keys.
        """
        if isinstance(value, dict):
            members = (f"{self._key(k, like)}: {self._inline(v, like)}" for k, v in value.items())
            return f"{{{', '.join(members)}}}"
        if isinstance(value, list):
            return f"[{', '.join(self._inline(each, like) for each in value)}]"
        if isinstance(value, Number):
            return str(value)
        if not isinstance(value, str):
            return json.dumps(value)
        is_quoted = not self._is_yaml or (like is not None and self._text[like.start] == '"')
        return _string(value, '"' if is_quoted and quote != "'" else quote)

    def _indent_step(self) -> str:
        """Return the whitespace that the file uses for one level of indentation."""
        for outer in walk(self._root):
            for inner in outer.value.members[:1] if outer.value.kind == "map" else ():
                step = self._indent(inner)[len(self._indent(outer)) :]
                if step and outer.key and not self._source.before(inner.start).strip():
                    return step
        first = self._root.members[0]
        return self._source.indent(first.start) or "  "

    def _indent(self, member: MemberSpan) -> str:
        before = self._source.before(member.start)
        is_in_list = self._is_yaml and not before.strip("- ")
        return " " * len(before) if is_in_list else self._source.indent(member.start)

    def _comma_after(self, member: MemberSpan) -> int | None:
        rest = self._skeleton[member.value.end :]
        return len(self._skeleton) - len(rest.lstrip()) if rest.lstrip()[:1] == "," else None

    def _needs_comma(self, section: ItemSpan, last: MemberSpan) -> bool:
        """Return whether to add a comma after `last`. Hjson files may omit commas."""
        others = section.members[:-1]
        is_usual = not others or any(self._comma_after(each) is not None for each in others)
        return is_usual and not self._runs_to_line_end(last.value)

    def _runs_to_line_end(self, item: ItemSpan) -> bool:
        """Return whether the item is an unquoted Hjson string, which extends to the line's end."""
        is_bare = (
            isinstance(item.data, str) and self._text[item.start : item.start + 1] not in "\"'"
        )
        return is_bare and not self._is_yaml

    def _ends_line(self, member: MemberSpan) -> bool:
        end = member.value.end
        return self._skeleton[end : self._end_of_comments(end)].strip() in ("", ",")

    def _end_of_comments(self, offset: int) -> int:
        """Return the end of the line, or of the last line of a block comment that starts on it."""
        end = self._source.line_end(offset)
        for start, stop in self._comments:
            if offset <= start < end < stop:
                end = self._source.line_end(stop)
        return end

    def _comments_in(self, start: int, end: int) -> list[Span]:
        return [span for span in self._comments if start <= span[0] < end]


def _string(text: str, quote: str) -> str:
    """Format a string in the given quote style if that keeps its meaning, or else as JSON."""
    if quote == "'" and _BARE.fullmatch(text):
        return f"'{text}'"
    is_plain = _BARE.fullmatch(text) and not _NUMBER.fullmatch(text)
    if quote != '"' and is_plain and yaml.safe_load(text) == text:
        return text
    return json.dumps(text, ensure_ascii=False)
