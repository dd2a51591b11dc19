"""The results of interpreting a shell script: its commands, the files it writes, and its faults."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from zdoctor.interpreter.shell.state import State
from zdoctor.interpreter.shell.text import HOLE, Holes, Text, joined
from zdoctor.model.launch import StrayCharacter
from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.tree import (
    Entry,
    Node,
    NotAnalyzed,
    Scalar,
    UnknownNode,
    Unparsable,
    rebuilt,
)

_FLAG_WITH_VALUE = re.compile(r"(--[A-Za-z][\w.+-]*)=")


class Command:
    """One command that the script may run. `is_certain` is False under an unknown condition."""

    def __init__(
        self,
        words: list[Text],
        state: State,
        holes: Holes,
        writes: Mapping[str, Document | None],
        is_certain: bool,
    ) -> None:
        self.state, self.writes, self.is_certain = state, writes, is_certain
        # The words of the wrapper that started the shell, such as `srun`, come before `first`.
        outer = nodes(state.under, holes)
        self.words, self.first = outer + nodes(words, holes), len(outer)
        self._holes = holes
        # The line after one that ends in a backslash and a space, and so is not continued.
        self.cut_off_at: Location | None = None
        self.is_in_background = False
        # True if it passes on arguments of the script that were not given.
        self.takes_more_arguments = False

    @cached_property
    def environment(self) -> dict[str, Entry]:
        return dict(self._variables(is_exported=True))

    @cached_property
    def unexported(self) -> dict[str, Entry]:
        return dict(self._variables(is_exported=False))

    def _variables(self, is_exported: bool) -> Iterator[tuple[str, Entry]]:
        for name, (items, at, exported) in self.state.variables.items():
            if at and items and exported == is_exported:
                text = items[0]
                yield name, Entry(at, self._holes.node(joined(text), text[0].at if text else at))


def nodes(words: list[Text], holes: Holes) -> list[Node]:
    """Return words as nodes. `--flag=$UNKNOWN` becomes two, so that the flag stays known."""
    result: list[Node] = []
    for word in words:
        text, at = joined(word), word[0].at
        if (
            HOLE.search(text)
            and (flag := _FLAG_WITH_VALUE.match(text))
            and not HOLE.search(flag[1])
        ):
            result.append(Scalar(flag[1], at))
            text = text[flag.end() :]
        result.append(holes.node(text, at))
    return result


class Document(NamedTuple):
    """A here-document that the script writes to a file, and the location where its text starts."""

    text: str
    at: Location

    def tree(self, dialect: str) -> Node:
        """Parse the text as a config. A value that contains a hole becomes unknown."""

        def leaf(node: Node) -> Node:
            return UnknownNode(node.at) if HOLE.search(str(getattr(node, "value", ""))) else node

        try:
            return rebuilt(
                parse_as("\n" * (self.at.line - 1) + self.text, self.at.path, dialect), leaf
            )
        except (Unparsable, NotAnalyzed) as error:
            # A hole may expand to any text, including text that makes the syntax valid.
            if HOLE.search(self.text) or isinstance(error, NotAnalyzed):
                return UnknownNode(self.at)
            raise


class Script:
    """Everything that was learned from one shell script."""

    def __init__(self) -> None:
        self.commands: list[Command] = []
        # The other scripts that it runs or sources.
        self.others: list[str] = []
        # The variables whose values it reads.
        self.read_names: set[str] = set()
        self.syntax_errors: list[Unparsable] = []
        self.stray_characters: list[StrayCharacter] = []
        # What could not be followed, each as a location and a clause that says why.
        self.gaps: list[tuple[Location, str]] = []
        # The `exit` at which it certainly ends.
        self.exits_at: Location | None = None
