"""Describe how one program is started: its launcher, arguments and environment."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.workspace import GPUS_NEEDED, References, Workspace
from zdoctor.model.launch import Launcher
from zdoctor.model.setup import Framework, Setup
from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value
from zdoctor.parsers.tree import Entry, Map, Node

if TYPE_CHECKING:
    from zdoctor.interpreter.shell.commands import Document

LAUNCH_NEEDED = Unknown("the script's launch command: pass the shell script that starts it too")


class LaunchContext(NamedTuple):
    """How a program is started. The defaults mean an unknown command in the current directory."""

    launcher: Launcher | None = None
    # The script's command-line arguments, or None if they are not known.
    words: list[Node] | None = None
    environment: Mapping[str, Entry] = {}
    world_size: Value[int] = GPUS_NEEDED
    working_dir: str = os.curdir
    # The files that the shell script writes, with their text where it is known.
    writes: Mapping[str, Document | None] = {}
    # The flags of `accelerate launch` merged over its config file, and the config file alone.
    accelerate: Map | None = None
    accelerate_file: Node | None = None
    # The flags of `fabric run`, which set Fabric's constructor arguments.
    fabric: Map | None = None

    @property
    def has_launcher(self) -> bool:
        return self.launcher is not None and self.launcher.tool not in ("python", "other")

    @property
    def is_one_process(self) -> bool:
        """Whether plain `python` starts the program, without srun. It may still spawn ranks."""
        if self.launcher is None or self.launcher.tool != "python":
            return False
        return self.launcher.allocation is None or self.launcher.allocation.srun_at is None

    def new_setup(
        self, framework: Framework | None, at: Location | None, workspace: Workspace
    ) -> Setup:
        """Create a Setup with this launch's launcher, Accelerate config and world size."""
        setup = Setup(framework, at, self.launcher)
        setup.gpus = Known(workspace.gpus) if workspace.gpus else ABSENT
        setup.accelerate = read.settings(self.accelerate_file)
        set_size(setup, workspace.world_size(self.world_size))
        return setup

    def references(self, workspace: Workspace) -> References:
        documents = {name: document for name, document in self.writes.items() if document}
        return References(workspace, self.working_dir, set(self.writes), documents)


def set_size(setup: Setup, ranks: Value[int]) -> None:
    """Set the world size. The job is assumed to be distributed unless the size is known to be 1."""
    setup.data_parallel_size = ranks
    setup.is_distributed = Known(not isinstance(ranks, Known) or ranks.value > 1)
