"""Find the training setups in the files and folders that a check is given."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name

from zdoctor.frontends.file_types import SUFFIXES, kind_of
from zdoctor.frontends.registry import FRONTENDS
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Setup
from zdoctor.parsers.files import display_path
from zdoctor.parsers.tree import NotAnalyzed

_SKIPPED_FOLDERS = {"__pycache__", "lightning_logs", "node_modules", "site-packages", "wandb"}


def find_setups(paths: Sequence[str], workspace: Workspace) -> list[Setup]:
    """Return the setups found in `paths`, followed by one that holds the file-level problems.

    Raises UsageError if nothing could be checked. Skipped files are listed in
    `workspace.unchecked`.
    """
    if not paths:
        raise UsageError("name a file or a folder to check.")
    named, kinds = _classify(paths, workspace)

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
    if not workspace.kinds:
        for path, reason in workspace.unchecked.items():
            raise UsageError(f"nothing was checked in {path}: {reason}.")
        raise UsageError(f"the folder {' and '.join(map(repr, paths))} holds no training setup.")
    for setup in (*setups, workspace.faults):
        setup.releases = workspace.releases
    return [*setups, workspace.faults]


def _classify(paths: Sequence[str], workspace: Workspace) -> tuple[set[str], dict[str, str]]:
    """Return the files that were named explicitly, and the kind of every file under `paths`."""
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")
    named = {display_path(path) for path in paths if not os.path.isdir(path)}
    kinds = {}
    for given in paths:
        for path in _walk(given, workspace) if os.path.isdir(given) else [display_path(given)]:
            try:
                workspace.files.read_bytes(path)
                kinds[path] = kind_of(path, workspace.files)
            except NotAnalyzed as reason:
                workspace.unchecked[path] = str(reason)
    return named, kinds


def _walk(top: str, workspace: Workspace) -> Iterator[str]:
    """Yield the files under `top` that may belong to a setup."""

    def on_error(error: OSError) -> None:
        workspace.unchecked[display_path(error.filename)] = f"it cannot be read ({error.strerror})"

    for folder, children, names in os.walk(top, onerror=on_error):
        is_environment = folder != top and ("pyvenv.cfg" in names or "conda-meta" in children)
        wanted = (c for c in children if not c.startswith(".") and c not in _SKIPPED_FOLDERS)
        children[:] = [] if is_environment else sorted(wanted)
        for name in () if is_environment else sorted(names):
            # A unit test may build a broken setup on purpose.
            is_test = name.startswith("test_") and "tests" in os.path.relpath(folder, top).split(
                os.sep
            )
            if os.path.splitext(name)[1].lower() in SUFFIXES and not is_test:
                yield display_path(os.path.join(folder, name))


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
