"""How one program is started."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.workspace import GPUS_NEEDED, References, Workspace
from zdoctor.interpreter.shell.commands import Document
from zdoctor.model.launch import Launcher
from zdoctor.model.setup import Framework, Setup
from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value
from zdoctor.parsers.tree import Entry, Map, Node

LAUNCH_NEEDED = Unknown("how the script is launched: pass the shell script that starts it too")


class LaunchContext(NamedTuple):
    """By default: in a way that we have not seen, from the working directory."""

    launcher: Launcher | None = None
    words: list[Node] | None = None
    environment: Mapping[str, Entry] = {}
    world_size: Value[int] = GPUS_NEEDED
    working_dir: str = os.curdir
    writes: Mapping[str, Document | None] = {}
    # The options of `accelerate launch`, over those of its config file, and that file.
    accelerate: Map | None = None
    accelerate_file: Node | None = None
    # The flags of `fabric run`, which stand for Fabric's arguments.
    fabric: Map | None = None

    @property
    def has_launcher(self) -> bool:
        return self.launcher is not None and self.launcher.tool not in ("python", "other")

    @property
    def is_one_process(self) -> bool:
        """Plain `python`, without srun. The program may still start ranks of its own."""
        if self.launcher is None or self.launcher.tool != "python":
            return False
        return self.launcher.allocation is None or self.launcher.allocation.srun_at is None

    def new_setup(
        self, framework: Framework | None, at: Location | None, workspace: Workspace
    ) -> Setup:
        setup = Setup(framework, at, self.launcher)
        setup.gpus = Known(workspace.gpus) if workspace.gpus else ABSENT
        setup.accelerate = read.settings(self.accelerate_file)
        set_size(setup, workspace.world_size(self.world_size))
        return setup

    def references(self, workspace: Workspace) -> References:
        documents = {name: document for name, document in self.writes.items() if document}
        return References(workspace, self.working_dir, set(self.writes), documents)


def set_size(setup: Setup, ranks: Value[int]) -> None:
    """A job that is written for several ranks is taken to have them, short of a count of 1."""
    setup.data_parallel_size = ranks
    setup.is_distributed = Known(not isinstance(ranks, Known) or ranks.value > 1)
