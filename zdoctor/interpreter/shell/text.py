"""Shell text that records where each part was written, and that may have unknown parts."""

from __future__ import annotations

import re
from typing import NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node, NotAnalyzed, Scalar, UnknownNode

MAX_CHARACTERS = 200_000
# An unknown part is written as a placeholder number, because a number is valid anywhere in a
# command or as a JSON value.
_PREFIX = "7340981265"
HOLE = re.compile(_PREFIX + r"(\d{6})")


class Piece(NamedTuple):
    """A run of characters that was written at one location."""

    text: str
    at: Location
    # True if the piece comes from an unquoted expansion, so that whitespace in it separates words.
    splits: bool = False


Text = list[Piece]


class Hole(NamedTuple):
    """An unknown part of a text. `source` is the variable or command that would supply it."""

    source: str
    at: Location
    # The wrapper command, such as `srun`, that started the shell which expands the hole.
    under: tuple[str, ...]


class Word(UnknownNode):
    """A word that is only partly known. `parts` is the literal text around its holes."""

    def __init__(self, at: Location, parts: list[str], holes: list[Hole]) -> None:
        super().__init__(at)
        self.parts, self.holes = parts, holes


class Holes:
    """Numbers the holes of one script, so that a placeholder can be traced back to its hole."""

    def __init__(self) -> None:
        self._holes: list[Hole] = []

    def create(self, hole: Hole) -> Text:
        """Register a hole, and return its placeholder text."""
        self._holes.append(hole)
        return [Piece(f"{_PREFIX}{len(self._holes) - 1:06}", hole.at)]

    def node(self, text: str, at: Location) -> Node:
        """Return a `Scalar` for fully known text, and a `Word` for text with placeholders."""
        parts = HOLE.split(text)
        if len(parts) == 1:
            return Scalar(text, at)
        numbers = [int(number) for number in parts[1::2]]
        return Word(at, parts[::2], [self._holes[n] for n in numbers if n < len(self._holes)])


def joined(text: Text) -> str:
    return "".join(piece.text for piece in text)


def known_text(text: Text | None) -> str | None:
    """Return the text as a string, or None if it contains a hole."""
    return None if text is None or HOLE.search(whole := joined(text)) else whole


def bounded(text: Text) -> Text:
    """Return `text` unchanged, or raise `NotAnalyzed` if it exceeds the size limit."""
    if len(text) > MAX_CHARACTERS // 10 or sum(len(p.text) for p in text) > MAX_CHARACTERS:
        raise NotAnalyzed(f"one of its values expands to more than {MAX_CHARACTERS:,} characters")
    return text


def lines(text: str, at: Location) -> Text:
    """Split literal text into one piece per line, so that each word keeps its location."""
    return [
        Piece(line, Location(at.path, at.line + number, 1) if number else at)
        for number, line in enumerate(text.splitlines(keepends=True))
    ] or [Piece("", at)]


def split(text: Text) -> list[Text]:
    """Apply the shell's word splitting to one expanded word."""
    words: list[Text] = [[]]
    for piece in text:
        if not piece.splits:
            words[-1].append(piece)
            continue
        for found in re.finditer(r"\s+|\S+", piece.text):
            if found[0].isspace():
                words.append([])
            else:
                at = piece.at._replace(column=piece.at.column + found.start())
                words[-1].append(Piece(found[0], at))
    return [word for word in words if word]
