"""Joins shell scripts, Python scripts and LightningCLI configs into the jobs that they make."""

from __future__ import annotations

from zdoctor.frontends.program import Launch
from zdoctor.frontends.python import Reading, read_cli_config, read_script
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.syntax.tree import Node, Refused, Scalar


def read_jobs(
    shells: list[str], scripts: list[str], configs: list[str], workspace: Workspace
) -> list[Setup]:
    """A file that a job has used is not checked again by itself, where it would lack context."""
    setups: list[Setup] = []

    def keep(reading: Reading) -> None:
        setups.extend(reading.setups)
        for path, kind in reading.sources.items():
            workspace.kinds.setdefault(path, kind)

    launched = set()
    for shell in shells:
        for script, launch in _launches(shell, workspace):
            launched.add(script)
            reading = read_script(script, launch, workspace)
            if reading.setups:
                workspace.kinds[shell] = "shell"
            keep(reading)

    alone = {s: read_script(s, Launch(), workspace) for s in scripts if s not in launched}
    imported = {path for script in alone for path in alone[script].sources if path != script}
    for path in imported | set(workspace.kinds):
        if path in alone and "__main__" not in workspace.files.loose_text(path):
            del alone[path]
    command_lines = [script for script in alone if alone[script].awaits_config]
    for script in alone:
        if script not in command_lines:
            keep(alone[script])

    unused = [config for config in configs if config not in workspace.kinds]
    # With just one LightningCLI script about, the configs can only be meant for it.
    paired = command_lines.pop() if len(command_lines) == 1 and unused else None
    # A config that another one names is read with that one, and only there.
    for config in sorted(
        unused, key=lambda path: "trainer" not in workspace.files.loose_text(path)
    ):
        if config in workspace.kinds:
            continue
        if paired:
            words: list[Node] = [Scalar(w, Location(config)) for w in ("fit", "--config", config)]
            keep(read_script(paired, Launch(words), workspace))
        else:
            keep(read_cli_config(config, workspace))
    for script in command_lines:
        keep(alone[script])
    return setups


def _launches(shell: str, workspace: Workspace) -> list[tuple[str, Launch]]:
    # Imported late, with its grammar.
    from zdoctor.frontends.launchers import find_launches

    try:
        return list(find_launches(shell, workspace))
    except Refused as reason:
        workspace.unchecked[shell] = str(reason)
        return []
