"""What following a shell script gives."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.interpreter.shell.text import HOLE
from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.tree import Entry, Node, Refused, UnknownNode, Unparsable, rebuilt


class Command(NamedTuple):
    # With the words of any command that it runs under, such as `srun`, first.
    words: list[Node]
    environment: dict[str, Entry]
    unexported: dict[str, Entry]
    working_dir: str
    is_certain: bool
    # A file that we could not read was sourced before it, and may have exported anything.
    follows_unseen: bool


class Document(NamedTuple):
    """The text that a script writes to a file, and where that text starts."""

    text: str
    at: Location

    def tree(self, dialect: str) -> Node:
        def leaf(node: Node) -> Node:
            return UnknownNode(node.at) if HOLE.search(str(getattr(node, "value", ""))) else node

        try:
            return rebuilt(
                parse_as("\n" * (self.at.line - 1) + self.text, self.at.path, dialect), leaf
            )
        except (Unparsable, Refused) as error:
            # What fills a hole may be any text at all, and may mend the syntax.
            if HOLE.search(self.text) or isinstance(error, Refused):
                return UnknownNode(self.at)
            raise


class Script(NamedTuple):
    commands: list[Command]
    # Each file that is written by redirection, by its name, with its text if that is known.
    writes: dict[str, Document | None]
    # The other scripts that it runs or sources.
    others: list[str]
