"""What one check shares among its frontends: the files, the user's flags and the faults so far."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from zdoctor.frontends.releases import find_release
from zdoctor.model.setup import FileFault, Release, Setup
from zdoctor.model.values import Known, Location, Unknown, Value
from zdoctor.syntax.files import Files, find
from zdoctor.syntax.tree import Node, Opaque, Refused, Unparsable, text_of

GPUS_NEEDED = Unknown("the number of GPUs: pass --gpus")


@dataclass
class Workspace:
    gpus: int | None = None
    nodes: int | None = None
    targets: dict[str, str] = field(default_factory=dict)
    files: Files = field(default_factory=Files)

    # The kind of each file that is part of a setup, and why each other file was not checked.
    kinds: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    releases: dict[str, Release] = field(default_factory=dict)
    # Files that cannot be parsed or found. They need no setup around them to be reported.
    faults: Setup = field(default_factory=Setup)

    def release(self, package: str, near: Location | None) -> Release:
        if package not in self.releases:
            path = near.path if near else os.path.join(os.curdir, "unnamed")
            self.releases[package] = find_release(package, self.targets, path, self.files)
        return self.releases[package]

    def world_size(self, from_files: Value[int] = GPUS_NEEDED) -> Value[int]:
        """`--gpus` is the user's own word, so it outranks the files."""
        return Known(self.gpus) if self.gpus else from_files

    def parse(self, path: str, kind: str, dialect: str) -> Node:
        """A config's tree, or an opaque node after noting why there is none.

        `dialect` is "hjson", "json", "yaml", or "pyyaml" for YAML in which `1e-4` is a string.
        """
        try:
            tree = parse_as(self.files.text(path), path, dialect)
        except Unparsable as error:
            self.unparsable(error, kind)
            return Opaque(Location(path), f"{path}, which cannot be parsed")
        except Refused as reason:
            self.unchecked[path] = str(reason)
            return Opaque(Location(path), f"{path}, which was not read")
        self.kinds[path] = kind
        return tree

    def unparsable(self, error: Unparsable, kind: str) -> None:
        self.kinds[error.at.path] = kind
        self.faults.unparsable_files.append(FileFault(error.at, error.cause, error.fix))


@dataclass
class References:
    """Follows one job's references to other files."""

    workspace: Workspace
    working_dir: str = os.curdir
    # The names of files that the job writes: what is on disk now is not what it will read.
    written: set[str] = field(default_factory=set)

    def locate(self, reference: Node, referrer: str) -> str | Opaque | None:
        """The file's path; None if there is no such file; opaque if we cannot say."""
        name = text_of(reference)
        if name is None:
            return reference if isinstance(reference, Opaque) else Opaque(reference.at)
        if os.path.basename(name) in self.written:
            return Opaque(reference.at, f"{name}, which the job writes at run time")
        return find(name, reference.at.path if reference.at else referrer, self.working_dir)

    def load(self, reference: Node, at: Location, kind: str, dialect: str) -> Node:
        """The config that the job cannot start without."""
        path = self.locate(reference, at.path)
        if isinstance(path, str):
            return self.workspace.parse(path, kind, dialect)
        if path is not None:
            return path
        name = text_of(reference) or ""
        fault = FileFault(reference.at or at, name, "correct the path, or create the file")
        self.workspace.faults.missing_files.append(fault)
        return Opaque(at, f"{name}, which was not found")


def parse_as(text: str, path: str, dialect: str) -> Node:
    # Imported late: most checks need one of the two parsers, and each takes 10 ms to load.
    if dialect.endswith("json"):
        from zdoctor.syntax.json_tree import parse_json

        return parse_json(text, path, strict=dialect == "json")
    from zdoctor.syntax.yaml_tree import parse_yaml

    return parse_yaml(text, path, exponents=dialect == "yaml")
