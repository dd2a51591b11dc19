"""Read the jobs that shell and sbatch scripts start."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

from zdoctor.frontends.file_types import kind_of
from zdoctor.frontends.launchers.command import Launch
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.launchers.lookup import Lookup
from zdoctor.frontends.launchers.scripts import ShellJob, find_launches
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.shell.parser import parse
from zdoctor.model.setup import FileFault, Setup
from zdoctor.model.values import Known, Location
from zdoctor.parsers.tree import NotAnalyzed, Scalar, text_of

_BREAKS_ON_CR = re.compile(rb"(\A#!.*|^#SBATCH.*|^\w+=.*|\\|\.py|\.json|\.yaml)\r$", re.MULTILINE)
_NAMES_A_JOB = re.compile(r"^#SBATCH|^[^#\n]*\b(torchrun|accelerate launch|deepspeed) ", re.M)
_TRAINER_FLAGS = {"per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type"}
ScriptReader = Callable[[str, LaunchContext], list[Setup]]


def read_shells(paths: list[str], workspace: Workspace, read_script: ScriptReader) -> list[Setup]:
    """Return the setups of every job that the shell scripts start.

    `read_script` returns the setups of one launched Python script.
    """
    jobs: dict[str, ShellJob] = {}
    lookup = Lookup(workspace.files)
    for path in paths:
        try:
            jobs[path] = find_launches(path, workspace, lookup)
        except NotAnalyzed as reason:
            workspace.unchecked[path] = str(reason)
    # A script that another script runs is read only as part of its caller.
    called_by_others = {
        other
        for path, job in jobs.items()
        for other in (job.script.others if job.launches else ())
        if other not in jobs or path not in jobs[other].script.others
    }
    setups: list[Setup] = []
    for path, job in jobs.items():
        if path not in called_by_others:
            setups += _read_job(path, job, workspace, lookup, read_script)
    return setups


def _read_job(
    path: str, job: ShellJob, workspace: Workspace, lookup: Lookup, read_script: ScriptReader
) -> list[Setup]:
    script, gaps = job.script, [*job.script.gaps]
    lost: list[tuple[Location, str]] = []
    setups: list[Setup] = []
    for launch in job.launches:
        found = _read_launch(launch, workspace, read_script)
        gaps += launch.gaps if found else []
        if launch.path is None and not any(setup.framework == "espnet" for setup in found):
            gaps += (missing := _script_not_found(launch, bool(found), workspace, lookup))
            lost += missing if _is_expected_here(launch, lookup) else []
        setups += found
    for error in script.syntax_errors:
        workspace.unparsable(error, "shell")
    if script.exits_at and not job.launches:
        gaps.insert(0, (script.exits_at, "it exits here, before it starts a job"))
    if setups or script.syntax_errors:
        for used in dict.fromkeys((path, *script.others)):
            workspace.kinds[used] = "shell"
            _check_encoding(used, workspace)
        workspace.add_gaps(gaps)
    elif path in workspace.named and (reasons := [*gaps, *_without_trainer(job, workspace)]):
        at, why = reasons[0]
        workspace.unchecked[path] = f"{f'line {at.line}' if at.path == path else at}: {why}"
    else:
        # Most scripts in a folder are not training jobs, and their gaps would only be noise.
        is_a_job = _NAMES_A_JOB.search(workspace.files.display_text(path))
        workspace.add_gaps(gaps if is_a_job else lost)
    return setups


def _without_trainer(job: ShellJob, workspace: Workspace) -> Iterator[tuple[Location, str]]:
    for launch in reversed(job.launches):
        if launch.path and launch.launcher.at:
            why = workspace.unchecked.get(
                launch.path, "no trainer or process group was found in it"
            )
            yield launch.launcher.at, f"it starts {launch.path}, but {why}"


def _check_encoding(path: str, workspace: Workspace) -> None:
    """Record the line endings or the byte-order mark of a script that was saved on Windows."""
    data, faults = workspace.files.read_bytes(path), workspace.faults.unparsable_files
    if b"\r" in data and (
        b"\n" not in data or _BREAKS_ON_CR.search(data) or _needs_unix_lines(data)
    ):
        cause = "saved with Windows line endings, which the shell reads as part of each line"
        faults.append(FileFault(Location(path), cause, "save it with Unix line endings"))
    elif data.startswith((b"\xff\xfe", b"\xfe\xff")):
        cause = "saved as UTF-16, which the shell cannot read"
        faults.append(FileFault(Location(path), cause, "save it as UTF-8"))
    elif data.startswith(b"\xef\xbb\xbf") and (b"#SBATCH" in data or data[3:4] not in b"#\n"):
        cause = "saved with a byte-order mark, which sbatch and bash read as part of its first line"
        faults.append(FileFault(Location(path), cause, "save it as UTF-8 without that mark"))


def _needs_unix_lines(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return parse(text).error is not None and parse(text.replace("\r", "")).error is None


def _script_not_found(
    launch: Launch, has_setup: bool, workspace: Workspace, lookup: Lookup
) -> list[tuple[Location, str]]:
    """Report a launched script that does not exist. Return the gap that it leaves."""
    name, script, at = launch.program, launch.launcher.script, launch.launcher.at
    if at is None or launch.launcher.cut_off_at or name.startswith("python"):
        return []
    checked = "only the launch command was checked" if has_setup else "it was not checked"
    if not name:
        return [(at, f"the script's name is known only at run time, so {checked}")]
    if not name.endswith(".py"):
        return [(at, f"the code of {name} is not in the project, so {checked}")] * has_setup
    if not has_setup:
        return [(at, f"{name} was not found, so {checked}")]
    workspace.unchecked.setdefault(name, "it was not found, so only its launch command was checked")
    if _is_expected_here(launch, lookup):
        workspace.missing(name, getattr(script, "at", None) or at)
    return []


def _is_expected_here(launch: Launch, lookup: Lookup) -> bool:
    """Return whether the script is the project's, and not on the cluster or in a container."""
    name, at = launch.program, launch.launcher.at
    return (
        isinstance(launch.launcher.script, Known)
        and name.endswith(".py")
        and not name.startswith((os.sep, "~"))
        and launch.command.state.is_dir_known
        and os.path.basename(name) not in launch.command.writes
        and not launch.is_in_container
        and at is not None
        and lookup.has_python(at.path)
    )


def _read_launch(launch: Launch, workspace: Workspace, read_script: ScriptReader) -> list[Setup]:
    """Return the setups of one launch, from its script or else from its recipe or its launcher."""
    context, launcher = launch.context, launch.launcher
    if "espnet2" in launch.program:
        from zdoctor.frontends.espnet import COMMAND, read_espnet

        trains = (
            COMMAND.search(launch.program) and "collect_stats" not in launcher.script_flags.values
        )
        return [read_espnet(None, context, workspace)] if trains else []
    known_keys = len(workspace.faults.stray_keys)
    if launch.path and (setups := read_script(launch.path, context)):
        # The rules on the launch command need to know which of its flags the script refuses.
        keys = [*workspace.faults.stray_keys[known_keys:], *setups[0].stray_keys]
        refused = tuple(key.at for key in keys if key.at and key.fate == "refused")
        for setup in setups:
            setup.launcher = setup.launcher and setup.launcher._replace(refused_at=refused)
        return setups
    # Treat the flags as training arguments only if the script is missing. A script that was read
    # and has no Trainer defines its own flags.
    recipe = None if launch.path else _find_recipe(context, workspace)
    has_flags = launch.program == "trl" or _TRAINER_FLAGS & set(launcher.script_flags)
    if launch.path is None and (recipe or has_flags):
        from zdoctor.frontends.transformers.recipes import read_recipe

        return [read_recipe(recipe, context, workspace)]
    # A command that is visibly broken is reported whatever it starts.
    dead_lines = launcher.allocation and launcher.allocation.dead_lines
    is_broken = launcher.cut_off_at or launcher.stray_characters or dead_lines
    if not (context.has_launcher or context.fabric or is_broken):
        return []
    if launch.path and (context.has_launcher or context.fabric):
        why = "zdoctor recognized no training code in it, so only its launch command was checked"
        workspace.unchecked.setdefault(launch.path, why)
    if context.accelerate:
        from zdoctor.frontends.accelerate.config_only import build_setup

        return [build_setup(context, workspace)]
    return [context.new_setup(None, launcher.at, workspace)]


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
