"""What one check shares among its frontends: the files, the user's flags and the faults so far."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from zdoctor.frontends.versions import find_version
from zdoctor.interpreter.shell.commands import Document
from zdoctor.model.setup import FileFault, Release, Setup
from zdoctor.model.values import Known, Location, Unknown, Value, first_set
from zdoctor.parsers.files import Files, find
from zdoctor.parsers.tree import Entry, Node, Refused, Scalar, UnknownNode, Unparsable, text_of

GPUS_NEEDED = Unknown("the number of GPUs: pass --gpus")


class Workspace:
    def __init__(self, gpus: int | None, nodes: int | None, targets: dict[str, str]) -> None:
        self.gpus, self.nodes, self.targets, self.files = gpus, nodes, targets, Files()
        # The kind of each file that is part of a setup, and why each other file was not checked.
        self.kinds: dict[str, str] = {}
        self.unchecked: dict[str, str] = {}
        self.releases: dict[str, Release] = {}
        # Faults that need no setup around them to be reported, such as a file that is not found.
        self.faults = Setup()

    def release(self, package: str, near: Location | None) -> Release:
        if package not in self.releases:
            path = near.path if near else os.path.join(os.curdir, "unnamed")
            self.releases[package] = find_version(package, self.targets, path, self.files)
        return self.releases[package]

    def world_size(self, from_files: Value[int] = GPUS_NEEDED) -> Value[int]:
        """`--gpus` is the user's own word, so it outranks the files."""
        if not self.gpus or (isinstance(from_files, Known) and from_files.value == self.gpus):
            return from_files
        return first_set(Known(self.gpus), from_files)

    def parse(self, path: str, kind: str, dialect: str) -> Node:
        """A config's tree, or an opaque node after noting why there is none."""
        try:
            tree = self.files.tree(path, dialect)
        except Unparsable as error:
            self.unparsable(error, kind)
            return UnknownNode(Location(path), f"{path}, which cannot be parsed")
        except Refused as reason:
            self.unchecked[path] = str(reason)
            return UnknownNode(Location(path), f"{path}, which was not read")
        self.kinds[path] = kind
        return tree

    def missing(self, name: str, at: Location) -> UnknownNode:
        self.faults.missing_files.append(
            FileFault(at, name, "correct the path, or create the file")
        )
        return UnknownNode(at, f"{name}, which was not found")

    def unparsable(self, error: Unparsable, kind: str) -> None:
        self.kinds[error.at.path] = kind
        self.faults.unparsable_files.append(FileFault(error.at, error.cause, error.fix))


class References(NamedTuple):
    """Follows one job's references to other files."""

    workspace: Workspace
    working_dir: str
    # The names of files that the job writes: what is on disk now is not what it will read.
    written: set[str]
    # Those among them whose text we know.
    documents: Mapping[str, Document]

    def locate(self, reference: Node, referrer: str) -> str | UnknownNode | None:
        """The file's path; None if there is no such file; opaque if we cannot say."""
        name = text_of(reference)
        if name is None:
            return reference if isinstance(reference, UnknownNode) else UnknownNode(reference.at)
        if os.path.basename(name) in self.written:
            return UnknownNode(reference.at, f"{name}, which the job writes at run time")
        return find(name, reference.at.path if reference.at else referrer, self.working_dir)

    def load(self, reference: Node, at: Location, kind: str, dialect: str) -> Node:
        """The config that the job cannot start without."""
        if document := self.documents.get(os.path.basename(text_of(reference) or "")):
            try:
                return document.tree(dialect)
            except Unparsable as error:
                self.workspace.unparsable(error, "shell")
                return UnknownNode(at, f"{text_of(reference)}, which cannot be parsed")
        path = self.locate(reference, at.path)
        if isinstance(path, str):
            return self.workspace.parse(path, kind, dialect)
        if path is not None:
            return path
        return self.workspace.missing(text_of(reference) or "", reference.at or at)

    def config(self, entry: Entry, kind: str, dialect: str) -> Node:
        """A setting that takes either a config or its path."""
        if not isinstance(entry.node, Scalar):
            return entry.node
        return self.load(entry.node, entry.at or entry.node.at or Location(""), kind, dialect)
