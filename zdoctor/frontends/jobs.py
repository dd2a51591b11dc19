"""Group shell scripts, Python scripts, and LightningCLI and Hydra configs into jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.prefilter import Prefilter
from zdoctor.frontends.python import ScriptAnalysis, read_config, read_script
from zdoctor.frontends.unfound import missing_parts, unreached_jobs
from zdoctor.frontends.unlaunched import read_unlaunched
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.parsers.files import folders_above
from zdoctor.parsers.tree import Node, Scalar


def read_jobs(paths: Mapping[str, list[str]], workspace: Workspace) -> list[Setup]:
    """Return the setups of the jobs among `paths`, which lists the files by kind.

    A file that one job uses is not checked a second time on its own.
    """
    setups: list[Setup] = []
    launched, prefilter = set(), Prefilter(workspace.files)

    def keep(analysis: ScriptAnalysis) -> None:
        setups.extend(analysis.setups)
        for path, kind in analysis.sources.items():
            workspace.kinds.setdefault(path, kind)

    def read_launched(script: str, context: LaunchContext) -> list[Setup]:
        launched.add(script)
        if not prefilter.may_start_a_job(script):
            return []
        analysis = read_script(script, context, workspace)
        keep(analysis._replace(setups=[]))
        return analysis.setups

    if paths["shell"]:
        # Imported lazily, since many checks have no shell script.
        from zdoctor.frontends.shells import read_shells

        setups += read_shells(paths["shell"], workspace, read_launched)
    scripts, configs = [s for s in paths["python"] if s not in launched], paths["lightning-cli"]
    standalone = read_unlaunched(scripts, lambda s: _context_of(s, workspace), prefilter, workspace)
    cli_scripts = [script for script in standalone if standalone[script].awaits_config]
    for script in standalone:
        if script not in cli_scripts:
            keep(standalone[script])

    # A config that another config names is read as part of that one, so complete configs go first.
    configs = sorted(configs, key=lambda path: "trainer" not in workspace.files.display_text(path))
    unpaired = dict.fromkeys(cli_scripts)
    for config in configs:
        if config in workspace.kinds:
            continue
        if script := _script_for(config, cli_scripts):
            unpaired.pop(script, None)
            words: list[Node] = [Scalar(w, Location(config)) for w in ("fit", "--config", config)]
            keep(read_script(script, LaunchContext(words=words), workspace))
        else:
            keep(read_config(config, "lightning-cli", workspace))
    for script in unpaired:
        keep(standalone[script])
    # The config in the topmost folder is the primary one, and its defaults list loads the others.
    for config in sorted(paths["hydra"], key=lambda path: path.count(os.sep)):
        if config not in workspace.kinds:
            keep(read_config(config, "hydra", workspace))
    runnable = (s for s in scripts if "__main__" in workspace.files.display_text(s))
    workspace.add_gaps(unreached_jobs([*sorted(launched), *runnable], workspace))
    workspace.add_gaps(missing_parts(setups, workspace))
    return setups


def _context_of(script: str, workspace: Workspace) -> LaunchContext:
    """Return how a script starts that no shell script names."""
    words: list[Node] = [Scalar(word, at) for word, at in workspace.arguments_of(script)]
    return LaunchContext(words=words or None)


def _script_for(config: str, scripts: list[str]) -> str:
    """Return a config's LightningCLI script: the nearest above it, or the only one, or else ""."""
    for folder in folders_above(config):
        if near := [s for s in scripts if os.path.dirname(os.path.abspath(s)) == folder]:
            scripts = near
            break
    return scripts[0] if len(scripts) == 1 else ""
