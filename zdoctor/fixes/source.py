"""Editable text that preserves a file's byte-order mark and the ending of each line."""

from __future__ import annotations

import re
from typing import NamedTuple

from zdoctor.parsers.encoding import decode, utf8_bom

_LINE_END = re.compile(r"\r\n|\r|\n")


class CannotFix(Exception):
    """A fix has to be skipped. The message is the reason, shown to the user under "Not fixed"."""


class Source(NamedTuple):
    """A file's text, and what is needed to turn it back into the same bytes."""

    # The text with Unix line endings and no byte-order mark.
    text: str
    line_endings: tuple[str, ...]
    bom: str

    @classmethod
    def from_bytes(cls, data: bytes) -> Source:
        body = decode(data)
        line_endings = tuple(_LINE_END.findall(body))
        return cls(_LINE_END.sub("\n", body), line_endings, utf8_bom(data))

    def encode(self) -> bytes:
        lines = zip(self.text.split("\n"), (*self.line_endings, ""), strict=True)
        return (self.bom + "".join(line + end for line, end in lines)).encode()

    def splice(self, start: int, end: int, new: str) -> Source:
        """Replace `text[start:end]` with `new`. New lines get the ending of the line at `start`."""
        first, gone = self.text.count("\n", 0, start), self.text.count("\n", start, end)
        usual = (
            self.line_endings[min(first, len(self.line_endings) - 1)] if self.line_endings else "\n"
        )
        line_endings = (
            *self.line_endings[:first],
            *[usual] * new.count("\n"),
            *self.line_endings[first + gone :],
        )
        return Source(self.text[:start] + new + self.text[end:], line_endings, self.bom)

    def line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def line_end(self, offset: int) -> int:
        found = self.text.find("\n", offset)
        return len(self.text) if found < 0 else found

    def before(self, offset: int) -> str:
        """Return the text between the start of the line and `offset`."""
        return self.text[self.line_start(offset) : offset]

    def indent(self, offset: int) -> str:
        """Return the indentation of the line that contains `offset`."""
        before = self.before(offset)
        return before[: len(before) - len(before.lstrip())]
