"""One run of one Python program, and the setups met on the way."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from zdoctor.frontends.workspace import GPUS_NEEDED, References, Workspace, parse_as
from zdoctor.model.setup import Setup
from zdoctor.model.values import Value
from zdoctor.syntax.python.builtin_functions import BuiltinFunctions
from zdoctor.syntax.python.command_line import Argparse
from zdoctor.syntax.python.data_methods import DataMethods
from zdoctor.syntax.python.machine import Machine
from zdoctor.syntax.python.stdlib import StandardLibrary
from zdoctor.syntax.tree import MORE, Entry, Map, Node, Opaque, Refused, Scalar, Unparsable

CONFIG_VARIABLE = "PL_DEEPSPEED_CONFIG_PATH"


@dataclass(frozen=True)
class Launch:
    """How a script is started. By default, with no arguments, from the working directory."""

    words: list[Node] = field(default_factory=list)
    environment: dict[str, Entry] = field(default_factory=dict)
    world_size: Value[int] = GPUS_NEEDED
    working_dir: str = os.curdir
    written: frozenset[str] = frozenset()


class Program:
    def __init__(self, entry: str, launch: Launch, workspace: Workspace) -> None:
        self.entry, self.launch, self.workspace = entry, launch, workspace
        self.references = References(workspace, launch.working_dir, set(launch.written))
        self.setups: list[Setup] = []
        # Config files that the program opens itself.
        self.opened: set[str] = set()

        # The one variable that is taken from zdoctor's own environment; any other could differ.
        self.environment = Map(None)
        self.environment.slots[CONFIG_VARIABLE] = Entry(None, Scalar(os.getenv(CONFIG_VARIABLE)))
        self.environment.slots.update(launch.environment.items())
        unseen = Opaque(None, "an environment variable that the job reads")
        self.environment.slots[MORE] = Entry(None, unseen)

        machine = self.machine = Machine(workspace.files, entry)
        machine.libraries += [
            BuiltinFunctions(machine),
            StandardLibrary(machine, self.environment, self._open, self.references.written),
            DataMethods(machine.heap),
            Argparse(machine, launch.words),
        ]

    def _open(self, reference: Node, syntax: str) -> Node:
        path = self.references.locate(reference, self.entry)
        if not isinstance(path, str):
            return path or Opaque(reference.at)
        try:
            text = self.workspace.files.text(path)
            self.machine.tick(len(text) // 20)
            tree = parse_as(text, path, "json" if syntax == "json" else "pyyaml")
        except Unparsable as error:
            self.workspace.unparsable(error, "other")
            return Opaque(reference.at, f"{path}, which cannot be parsed")
        except Refused:
            return Opaque(reference.at)
        self.opened.add(path)
        return tree
