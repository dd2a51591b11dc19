"""Shell text that records where each part was written, and that may have unknown parts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node, NotAnalyzed, Scalar, UnknownNode

MAX_CHARACTERS = 200_000
BLANKS = " \t\n"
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
# An input that the script reads and was not given. It is empty, unless the user supplies it.
Missing = Literal["argument", "variable"]


class Hole(NamedTuple):
    """An unknown part of a text. `source` is the variable or command that would supply it."""

    source: str
    at: Location
    # The wrapper command, such as `srun`, that started the shell which expands the hole.
    under: tuple[str, ...]
    missing: Missing | None = None
    # If it is known to hold nothing but some of these flags with their values, their names.
    flags: tuple[str, ...] = ()


class Word(UnknownNode):
    """A word that is only partly known. `parts` is the literal text around its holes."""

    def __init__(self, at: Location, parts: list[str], holes: list[Hole]) -> None:
        super().__init__(at)
        self.parts, self.holes = parts, holes
        for hole in holes:
            if hole.missing == "argument":
                self.needs = f"the arguments of {hole.at.path}: pass them after --"
                break


class Holes:
    """Numbers the holes of one script, so that a placeholder can be traced back to its hole."""

    def __init__(self) -> None:
        self._holes: list[Hole] = []

    def create(self, hole: Hole) -> Text:
        """Register a hole, and return its placeholder text."""
        self._holes.append(hole)
        return [Piece(f"{_PREFIX}{len(self._holes) - 1:06}", hole.at)]

    def within(self, text: str) -> list[Hole]:
        return [self._holes[n] for n in map(int, HOLE.findall(text)) if n < len(self._holes)]

    def without_missing(self, text: str) -> str:
        """Return the text as it is if the user supplies none of the missing inputs."""
        return HOLE.sub(
            lambda found: found[0] * (not any(hole.missing for hole in self.within(found[0]))), text
        )

    def node(self, text: str, at: Location) -> Node:
        """Return a `Scalar` for fully known text, and a `Word` for text with placeholders."""
        parts = HOLE.split(text)
        return Scalar(text, at) if len(parts) == 1 else Word(at, parts[::2], self.within(text))


def joined(text: Text) -> str:
    return text[0].text if len(text) == 1 else "".join([piece.text for piece in text])


def known_text(text: Text | None) -> str | None:
    """Return the text as a string, or None if it contains a hole."""
    return None if text is None or _PREFIX in (whole := joined(text)) else whole


def separated(items: Iterable[Text], separator: Piece) -> Text:
    return [piece for item in items for piece in (*item, separator)][:-1]


def bounded(text: Text) -> Text:
    """Return `text` unchanged, or raise `NotAnalyzed` if it exceeds the size limit."""
    if len(text) > MAX_CHARACTERS // 10 or len(joined(text)) > MAX_CHARACTERS:
        raise NotAnalyzed(f"one of its values expands to more than {MAX_CHARACTERS:,} characters")
    return text


def lines(text: str, at: Location) -> Text:
    """Split literal text into one piece per line, so that each word keeps its location."""
    if "\n" not in text:
        return [Piece(text, at)]
    return [
        Piece(line, Location(at.path, at.line + number, 1) if number else at)
        for number, line in enumerate(re.findall(r".*\n|.+", text))
    ]


def split(text: Text, separators: str = BLANKS) -> list[Text]:
    """Apply the shell's word splitting to one expanded word."""
    words: list[Text] = [[]]
    for piece in text:
        if not piece.splits:
            words[-1].append(piece)
            continue
        column = piece.at.column
        runs = re.split(f"[{re.escape(separators)}]", piece.text) if separators else [piece.text]
        for index, run in enumerate(runs):
            if index and words[-1]:
                words.append([])
            if run:
                words[-1].append(Piece(run, Location(piece.at.path, piece.at.line, column)))
            column += len(run) + 1
    return [word for word in words if word]


def splittable(text: Text) -> Text:
    return [Piece(piece.text, piece.at, True) for piece in text]
