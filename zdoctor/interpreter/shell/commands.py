"""The results of interpreting a shell script: its commands and the files that it writes."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.interpreter.shell.text import HOLE
from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.tree import Entry, Node, NotAnalyzed, UnknownNode, Unparsable, rebuilt


class Command(NamedTuple):
    """One command that the script may run. `is_certain` is False under an unknown condition."""

    # The words of any wrapper command, such as `srun`, come first.
    words: list[Node]
    environment: dict[str, Entry]
    unexported: dict[str, Entry]
    working_dir: str
    is_certain: bool
    # True if an unreadable file was sourced earlier, which may have exported any variable.
    after_unread_source: bool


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


class Script(NamedTuple):
    """Everything that was learned from one shell script."""

    commands: list[Command]
    # The files written by redirection or `sed -i`, by base name, with their text if it is known.
    writes: dict[str, Document | None]
    # The other scripts that it runs or sources.
    others: list[str]
