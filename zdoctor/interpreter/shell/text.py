"""Text that remembers where each part was written, and may have parts that are not known."""

from __future__ import annotations

import re
from typing import NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node, Refused, Scalar, UnknownNode

MAX_CHARACTERS = 200_000
# An unknown part is written as a number, which can stand anywhere in a command or in JSON.
_PREFIX = "7340981265"
HOLE = re.compile(_PREFIX + r"(\d{6})")


class Piece(NamedTuple):
    text: str
    at: Location
    # It comes from an expansion outside quotes, so white space in it separates words.
    splits: bool = False


Text = list[Piece]


class Hole(NamedTuple):
    """`source` is the variable's name or the command that would fill it."""

    source: str
    at: Location
    # The words that start the shell which expands it, such as `srun`.
    under: tuple[str, ...]


class Word(UnknownNode):
    """A word that is known only in part. `parts` is the text around its holes."""

    def __init__(self, at: Location, parts: list[str], holes: list[Hole]) -> None:
        super().__init__(at)
        self.parts, self.holes = parts, holes


class Holes:
    def __init__(self) -> None:
        self._holes: list[Hole] = []

    def create(self, hole: Hole) -> Text:
        self._holes.append(hole)
        return [Piece(f"{_PREFIX}{len(self._holes) - 1:06}", hole.at)]

    def node(self, text: str, at: Location) -> Node:
        parts = HOLE.split(text)
        if len(parts) == 1:
            return Scalar(text, at)
        numbers = [int(number) for number in parts[1::2]]
        return Word(at, parts[::2], [self._holes[n] for n in numbers if n < len(self._holes)])


def joined(text: Text) -> str:
    return "".join(piece.text for piece in text)


def known_text(text: Text | None) -> str | None:
    return None if text is None or HOLE.search(whole := joined(text)) else whole


def bounded(text: Text) -> Text:
    if len(text) > MAX_CHARACTERS // 10 or sum(len(p.text) for p in text) > MAX_CHARACTERS:
        raise Refused(f"one of its values grows past {MAX_CHARACTERS:,} characters")
    return text


def lines(text: str, at: Location) -> Text:
    """Literal text, a piece for each line, so that each word in it keeps its place."""
    return [
        Piece(line, Location(at.path, at.line + number, 1) if number else at)
        for number, line in enumerate(text.splitlines(keepends=True))
    ] or [Piece("", at)]


def split(text: Text) -> list[Text]:
    """The words that the shell makes of one expanded word."""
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
