"""Joins shell scripts, Python scripts and LightningCLI configs into the jobs that they make."""

from __future__ import annotations

import os

from zdoctor.frontends.program import Launch
from zdoctor.frontends.python import Reading, read_cli_config, read_script
from zdoctor.frontends.reach import Reach
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.syntax.files import folders_above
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

    launched, reach = set(), Reach(workspace.files)
    for shell in shells:
        for script, launch in _launches(shell, workspace):
            launched.add(script)
            if not reach.may_start_a_job(script):
                continue
            reading = read_script(script, launch, workspace)
            if reading.setups:
                workspace.kinds[shell] = "shell"
            keep(reading)

    scripts = [s for s in scripts if s not in launched and reach.may_start_a_job(s)]
    alone = {script: read_script(script, Launch(), workspace) for script in scripts}
    imported = {path for script in alone for path in alone[script].sources if path != script}
    for path in imported | set(workspace.kinds):
        if path in alone and "__main__" not in workspace.files.loose_text(path):
            del alone[path]
    command_lines = [script for script in alone if alone[script].awaits_config]
    for script in alone:
        if script not in command_lines:
            keep(alone[script])

    # A config that another one names is read with that one, so whole configs go first.
    configs = sorted(configs, key=lambda path: "trainer" not in workspace.files.loose_text(path))
    unpaired = dict.fromkeys(command_lines)
    for config in configs:
        if config in workspace.kinds:
            continue
        if script := _script_for(config, command_lines):
            unpaired.pop(script, None)
            words: list[Node] = [Scalar(w, Location(config)) for w in ("fit", "--config", config)]
            keep(read_script(script, Launch(words), workspace))
        else:
            keep(read_cli_config(config, workspace))
    for script in unpaired:
        keep(alone[script])
    return setups


def _script_for(config: str, scripts: list[str]) -> str:
    """The LightningCLI script that a config is for: the nearest above it, or else the only one."""
    for folder in folders_above(config):
        if near := [s for s in scripts if os.path.dirname(os.path.abspath(s)) == folder]:
            scripts = near
            break
    return scripts[0] if len(scripts) == 1 else ""


def _launches(shell: str, workspace: Workspace) -> list[tuple[str, Launch]]:
    # Imported late, with its grammar.
    from zdoctor.frontends.launchers import find_launches

    try:
        return list(find_launches(shell, workspace))
    except Refused as reason:
        workspace.unchecked[shell] = str(reason)
        return []
