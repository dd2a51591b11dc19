"""Finds the setups among the paths that a check is given."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from zdoctor.frontends.deepspeed.config import read_alone
from zdoctor.frontends.kinds import NOT_READ, SUFFIXES, kind_of
from zdoctor.frontends.trainer_config import read_trainer_config
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Setup
from zdoctor.syntax.files import shown
from zdoctor.syntax.tree import Refused

_SKIPPED_FOLDERS = {"__pycache__", "lightning_logs", "node_modules", "site-packages", "wandb"}
# Python that trains, or configures training, in a way that no frontend follows.
_UNREAD_PYTHON = {
    "Hugging Face's Trainer": re.compile(r"TrainingArguments|(SFT|DPO|GRPO)Config"),
    "Accelerate": re.compile(r"= *(accelerate\.)?Accelerator\("),
    "Fabric": re.compile(r"\bFabric\("),
    "torch.distributed directly": re.compile(r"init_process_group\(|fully_shard\("),
}


def find_setups(paths: Sequence[str], workspace: Workspace) -> list[Setup]:
    """Raises UsageError if there is none. Files that were left out are in `workspace.unchecked`."""
    named, kinds = _classify(paths, workspace)

    def of_kind(kind: str) -> list[str]:
        return [path for path in kinds if kinds[path] == kind]

    setups: list[Setup] = []
    if {"shell", "python", "lightning-cli"} & set(kinds.values()):
        # Imported late: a lone DeepSpeed config needs none of the Python reader.
        from zdoctor.frontends.jobs import read_jobs

        setups += read_jobs(
            of_kind("shell"), of_kind("python"), of_kind("lightning-cli"), workspace
        )
    for path in of_kind("deepspeed"):
        if path not in workspace.kinds:
            setups.append(read_alone(path, workspace))
    setups += [read_trainer_config(path, workspace) for path in of_kind("zdoctor")]

    for path, kind in kinds.items():
        if path not in workspace.kinds and (why := _why_left(path, kind, path in named, workspace)):
            workspace.unchecked.setdefault(path, why)
    if not workspace.kinds:
        for path, reason in workspace.unchecked.items():
            raise UsageError(f"nothing was checked in {path}: {reason}.")
        raise UsageError(f"the folder {' and '.join(map(repr, paths))} holds no training setup.")
    return [*setups, workspace.faults]


def _classify(paths: Sequence[str], workspace: Workspace) -> tuple[set[str], dict[str, str]]:
    """The files that were named one by one, and the kind of every file."""
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist.")
    named = {shown(path) for path in paths if not os.path.isdir(path)}
    kinds = {}
    for given in paths:
        for path in _walk(given, workspace) if os.path.isdir(given) else [shown(given)]:
            try:
                workspace.files.read_bytes(path)
                kinds[path] = kind_of(path, workspace.files)
            except Refused as reason:
                workspace.unchecked[path] = str(reason)
    return named, kinds


def _walk(top: str, workspace: Workspace) -> Iterator[str]:
    def note(error: OSError) -> None:
        workspace.unchecked[shown(error.filename)] = f"it cannot be read ({error.strerror})"

    for folder, children, names in os.walk(top, onerror=note):
        is_environment = folder != top and ("pyvenv.cfg" in names or "conda-meta" in children)
        wanted = (c for c in children if not c.startswith(".") and c not in _SKIPPED_FOLDERS)
        children[:] = [] if is_environment else sorted(wanted)
        for name in () if is_environment else sorted(names):
            if os.path.splitext(name)[1].lower() in SUFFIXES:
                yield shown(os.path.join(folder, name))


def _why_left(path: str, kind: str, is_named: bool, workspace: Workspace) -> str | None:
    if kind in NOT_READ:
        return f"it is {NOT_READ[kind]}, which this version of zdoctor does not read"
    if kind == "python":
        text = workspace.files.loose_text(path)
        for name, sign in _UNREAD_PYTHON.items():
            if sign.search(text):
                return f"it uses {name}, which this version of zdoctor does not read"
    if not is_named:
        return None
    if not workspace.files.loose_text(path).strip():
        return "it is empty"
    return {
        "python": "no Lightning Trainer, LightningCLI or deepspeed.initialize was found in it",
        "shell": "it starts no Lightning or DeepSpeed script that could be found",
    }.get(kind, "it is not a training setup (a DeepSpeed, LightningCLI or zdoctor config)")
