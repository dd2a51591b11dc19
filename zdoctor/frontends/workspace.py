"""The state that all frontends share during one check, and the lookup of referenced files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from zdoctor.frontends.versions import Versions
from zdoctor.model.findings import Unchecked
from zdoctor.model.setup import FileFault, Release, Setup
from zdoctor.model.values import Known, Location, Unknown, Value, first_set
from zdoctor.parsers.files import Files, find
from zdoctor.parsers.tree import Entry, Node, NotAnalyzed, Scalar, UnknownNode, Unparsable, text_of

if TYPE_CHECKING:
    from zdoctor.interpreter.shell.commands import Document

# The path of a finding in the words that follow `--`.
COMMAND_LINE = "command line"
GPUS_NEEDED = Unknown("the number of GPUs: pass --gpus")


class Workspace:
    """The file cache, the user's flags and the file-level problems of one check."""

    def __init__(
        self,
        gpus: int | None,
        nodes: int | None,
        targets: dict[str, str],
        arguments: Sequence[str] = (),
    ) -> None:
        self.gpus, self.nodes, self.targets, self.files = gpus, nodes, targets, Files()
        # The files that the user named, and the arguments of the script among them.
        self.named: set[str] = set()
        self.arguments = arguments
        # The kind of each file that is part of a setup, and why each other file was not checked.
        self.kinds: dict[str, str] = {}
        self.unchecked: dict[str, str] = {}
        # The parts of checked files that could not be followed, each with the reason.
        self.gaps: dict[tuple[Location, str], None] = {}
        self.versions = Versions(targets, self.files, self.unchecked)
        self.releases = self.versions.used
        # Problems that belong to no particular setup, such as a missing file.
        self.faults = Setup()

    def arguments_of(self, script: str) -> list[tuple[str, Location]]:
        """Return the script's own arguments, each with its place on zdoctor's command line."""
        located, column = [], 1
        for word in self.arguments if script in self.named else ():
            located.append((word, Location(COMMAND_LINE, 1, column)))
            column += len(word) + 1
        return located

    def add_gaps(self, gaps: Iterable[tuple[Location, str]]) -> None:
        self.gaps.update(dict.fromkeys(gaps))

    def not_checked(self) -> list[Unchecked]:
        """Return the files that were not checked, and then the parts of files."""
        files = (Unchecked(*item) for item in sorted(self.unchecked.items()))
        parts = (Unchecked(at.path, f"line {at.line}: {why}") for at, why in sorted(self.gaps))
        return [*files, *dict.fromkeys(parts)]

    def version_of(self, package: str, near: Location | None) -> Release:
        """Return the version of `package` to check against. Pins are looked for above `near`."""
        return self.versions.use(package, near)

    def world_size(self, from_files: Value[int] = GPUS_NEEDED) -> Value[int]:
        """Return the number of ranks. `--gpus` takes precedence over what the files say."""
        if not self.gpus or (isinstance(from_files, Known) and from_files.value == self.gpus):
            return from_files
        return first_set(Known(self.gpus), from_files)

    def parse(self, path: str, kind: str, dialect: str) -> Node:
        """Parse a config. If that fails, record the reason and return an unknown node."""
        try:
            tree = self.files.tree(path, dialect)
        except Unparsable as error:
            self.unparsable(error, kind)
            return UnknownNode(Location(path), f"the contents of {path}, which cannot be parsed")
        except NotAnalyzed as reason:
            self.unchecked[path] = str(reason)
            return UnknownNode(
                Location(path), f"the contents of {path}, which was not read: {reason}"
            )
        self.kinds[path] = kind
        return tree

    def missing(self, name: str, at: Location) -> UnknownNode:
        """Record that a referenced file does not exist, and return an unknown node in its place."""
        if name.startswith((os.sep, "~")) and not os.path.isdir(os.path.dirname(name)):
            self.add_gaps([(at, f"{name} was not read, since its folder is not on this machine")])
        else:
            fault = FileFault(at, name, "correct the path, or create the file")
            self.faults.missing_files.append(fault)
        return UnknownNode(at, f"the contents of {name}, which was not found: check its path")

    def unparsable(self, error: Unparsable, kind: str) -> None:
        self.kinds[error.at.path] = kind
        self.faults.unparsable_files.append(FileFault(error.at, error.cause, error.fix))


class References(NamedTuple):
    """Resolves one job's references to other files."""

    workspace: Workspace
    working_dir: str
    # The names of the files that the job writes. What is on disk now is not what the job will read.
    written: set[str]
    # The written files whose text is known, such as here-documents.
    documents: Mapping[str, Document]

    def locate(self, reference: Node, referrer: str) -> str | UnknownNode | None:
        """Return the referenced file's path, None if it is missing, or an unknown node.

        The result is unknown if the file's name is not known, or if the job writes the file.
        """
        name = text_of(reference)
        if name is None:
            return reference if isinstance(reference, UnknownNode) else UnknownNode(reference.at)
        if os.path.basename(name) in self.written:
            return UnknownNode(
                reference.at, f"the contents of {name}, which the job writes at run time"
            )
        return find(name, reference.at.path if reference.at else referrer, self.working_dir)

    def load(self, reference: Node, at: Location, kind: str, dialect: str) -> Node:
        """Load a config that the job cannot start without, and report it if it is missing."""
        if document := self.documents.get(os.path.basename(text_of(reference) or "")):
            try:
                return document.tree(dialect)
            except Unparsable as error:
                self.workspace.unparsable(error, "shell")
                return UnknownNode(
                    at, f"the contents of {text_of(reference)}, which cannot be parsed"
                )
        path = self.locate(reference, at.path)
        if isinstance(path, str):
            return self.workspace.parse(path, kind, dialect)
        if path is not None:
            return path
        return self.workspace.missing(text_of(reference) or "", reference.at or at)

    def config(self, entry: Entry, kind: str, dialect: str) -> Node:
        """Return the config of a setting that accepts either an inline config or a path."""
        if not isinstance(entry.node, Scalar):
            return entry.node
        return self.load(entry.node, entry.at or entry.node.at or Location(""), kind, dialect)
