"""Find the training setups in the files and folders that a check is given."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from pkgutil import resolve_name

from zdoctor.frontends.file_types import kind_of
from zdoctor.frontends.folders import walk
from zdoctor.frontends.registry import FRONTENDS
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Setup
from zdoctor.parsers.files import display_path
from zdoctor.parsers.tree import NotAnalyzed


def find_setups(paths: Sequence[str], workspace: Workspace) -> list[Setup]:
    """Return the setups found in `paths`, followed by one that holds the file-level problems.

    Raises UsageError if nothing could be checked. Skipped files are listed in
    `workspace.unchecked`.
    """
    if not paths:
        raise UsageError("name a file or a folder to check.")
    named, kinds = _classify(paths, workspace)
    workspace.named = named
    scripts = [path for path in named if kinds.get(path) in ("shell", "python")]
    if workspace.arguments and len(scripts) != 1:
        raise UsageError(
            f"the arguments after -- need one shell or Python script, but {len(scripts)} are named."
        )

    by_kind: dict[str, list[str]] = defaultdict(list)
    for path, kind in kinds.items():
        by_kind[kind].append(path)
    setups: list[Setup] = []
    # Frontends are imported lazily: a check should take about 0.1 s, and most use only a few.
    if by_kind.keys() & {"shell", "python", "lightning-cli", "hydra"}:
        from zdoctor.frontends.jobs import read_jobs

        setups += read_jobs(by_kind, workspace)
    for frontend in FRONTENDS:
        setups += [
            resolve_name(frontend.config_reader)(p, workspace)
            for p in by_kind[frontend.config_kind]
            if p not in workspace.kinds and (p in named or p not in workspace.unchecked)
        ]

    for path, kind in kinds.items():
        if path not in workspace.kinds and (
            why := _why_unchecked(path, kind, path in named, workspace)
        ):
            workspace.unchecked.setdefault(path, why)
    faults = workspace.faults.unparsable_files or workspace.faults.missing_files
    asked_for = named or workspace.kinds.keys()
    is_abandoned = not (setups or faults) and asked_for <= workspace.unchecked.keys()
    if is_abandoned or not workspace.kinds:
        # A file that the user named comes first.
        for path, reason in sorted(
            workspace.not_checked(), key=lambda each: each.path not in named
        ):
            raise UsageError(f"nothing was checked in {path}: {reason}.")
        raise UsageError(f"the folder {' and '.join(map(repr, paths))} holds no training setup.")
    for setup in (*setups, workspace.faults):
        setup.releases = workspace.versions.of_job(setup.at)
    return [*setups, workspace.faults]


def _classify(paths: Sequence[str], workspace: Workspace) -> tuple[set[str], dict[str, str]]:
    """Return the files that were named explicitly, and the kind of every file under `paths`."""

    def on_error(error: OSError) -> None:
        workspace.unchecked[display_path(error.filename)] = f"it cannot be read ({error.strerror})"

    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")
    named = {display_path(path) for path in paths if not os.path.isdir(path)}
    kinds = {}
    for given in paths:
        for path in walk(given, on_error) if os.path.isdir(given) else [display_path(given)]:
            try:
                workspace.files.read_bytes(path)
                kinds[path] = kind_of(path, workspace.files)
            except NotAnalyzed as reason:
                workspace.unchecked[path] = str(reason)
    return named, kinds


def _why_unchecked(path: str, kind: str, is_named: bool, workspace: Workspace) -> str | None:
    """Explain why an explicitly named file was not checked. Other files are skipped silently."""
    if not is_named:
        return None
    if not workspace.files.display_text(path).strip():
        return "it is empty"
    return {
        "python": "no trainer, DeepSpeed engine or process group was found in it",
        "shell": "no command that starts a training script was found in it",
    }.get(kind, "it is not a training setup")
