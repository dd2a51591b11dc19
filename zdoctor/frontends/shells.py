"""Read the jobs that shell and sbatch scripts start."""

from __future__ import annotations

import re
from collections.abc import Callable

from zdoctor.frontends.file_types import kind_of
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.launchers.scripts import Launch, find_launches
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import FileFault, Setup
from zdoctor.model.values import Location
from zdoctor.parsers.tree import NotAnalyzed, Scalar, text_of

_BREAKS_ON_CR = re.compile(rb"(\A#!.*|^#SBATCH.*|^\w+=.*|\\|\.py|\.json|\.yaml)\r$", re.MULTILINE)
_TRAINER_FLAGS = {"per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type"}


def read_shells(
    paths: list[str], workspace: Workspace, read_script: Callable[[str, LaunchContext], list[Setup]]
) -> list[Setup]:
    """Return the setups of every job that the shell scripts start.

    `read_script` returns the setups of one launched Python script.
    """
    found: dict[str, tuple[list[Launch], list[str]]] = {}
    for path in paths:
        try:
            found[path] = find_launches(path, workspace)
        except NotAnalyzed as reason:
            workspace.unchecked[path] = str(reason)
    # A script that another script runs is read only as part of its caller.
    called_by_others = {
        other
        for path, (launches, others) in found.items()
        if launches
        for other in others
        if other != path
    }
    setups: list[Setup] = []
    for path, (launches, others) in found.items():
        script_setups = (
            []
            if path in called_by_others
            else [s for each in launches for s in _read_launch(each, workspace, read_script)]
        )
        for used in (path, *others) if script_setups else ():
            workspace.kinds[used] = "shell"
            if _BREAKS_ON_CR.search(workspace.files.read_bytes(used)):
                cause = (
                    "saved with Windows line endings, which the shell reads as part of each line"
                )
                workspace.faults.unparsable_files.append(
                    FileFault(Location(used), cause, "save it with Unix line endings")
                )
        setups += script_setups
    return setups


def _read_launch(
    launch: Launch, workspace: Workspace, read_script: Callable[[str, LaunchContext], list[Setup]]
) -> list[Setup]:
    """Return the setups of one launch, from its script or else from its recipe or its launcher."""
    context = launch.context
    assert context.launcher is not None
    if "espnet2" in launch.program:
        from zdoctor.frontends.espnet import COMMAND, read_espnet

        trains = (
            COMMAND.search(launch.program)
            and "collect_stats" not in context.launcher.script_flags.values
        )
        return [read_espnet(None, context, workspace)] if trains else []
    if launch.path and (setups := read_script(launch.path, context)):
        return setups
    recipe = _find_recipe(context, workspace)
    # Treat the flags as training arguments only if the script is missing. A script that was read
    # and has no Trainer defines its own flags.
    if launch.path is None and (recipe or _TRAINER_FLAGS & set(context.launcher.script_flags)):
        from zdoctor.frontends.transformers.recipes import read_recipe

        return [read_recipe(recipe, context, workspace)]
    if not context.has_launcher:
        return []
    if launch.program.endswith(".py"):
        why = "zdoctor recognized no training code in it" if launch.path else "it was not found"
        workspace.unchecked.setdefault(
            launch.path or launch.program, f"{why}, so only its launch command was checked"
        )
    if context.accelerate:
        from zdoctor.frontends.accelerate.config_only import build_setup

        return [build_setup(context, workspace)]
    return [context.new_setup(None, context.launcher.at, workspace)]


def _find_recipe(context: LaunchContext, workspace: Workspace) -> str | None:
    """Return the path of a Hugging Face recipe among the command's arguments, if there is one."""
    references = context.references(workspace)
    for word in context.words or ():
        name = (text_of(word) or "").rpartition("=")[2]
        if name.endswith((".yaml", ".yml")) and word.at:
            path = references.locate(Scalar(name, word.at), word.at.path)
            try:
                if isinstance(path, str) and kind_of(path, workspace.files) == "hf-trainer":
                    return path
            except NotAnalyzed:
                continue
    return None
