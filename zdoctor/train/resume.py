"""Decides where a run starts, and refuses a start that would lose or corrupt earlier work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job, zero_stage
from zdoctor.train.store import Checkpoint, RunFolder

# Loading would either fail on a change to these, or quietly restore the old value.
_FIXED = ("model.", "precision", "optimizer.weight_decay")


def steps_done(
    folder: RunFolder, job: Job, world_size: int, resume: bool, say: Callable[[str], None]
) -> int:
    if not resume:
        if folder.has_run:
            raise UsageError(
                f"{folder.path} already holds a run; pass --resume to continue it, "
                "or choose another --output."
            )
        return 0
    checkpoint, damaged = folder.newest_checkpoint()
    if checkpoint is None:
        why = f" ({damaged[0]})" if damaged else ""
        raise UsageError(f"{folder.path} has no whole checkpoint to resume from{why}.")
    _require_same_layout(checkpoint, job, world_size)
    before, now = _flatten(asdict(checkpoint.job)), _flatten(asdict(job))
    changed = [key for key in now if before[key] != now[key]]
    for key in changed:
        if key.startswith(_FIXED):
            raise UsageError(
                f"{checkpoint.path} was saved with {key} {before[key]}, and cannot resume "
                f"with {now[key]}."
            )
    for damage in damaged:
        say(f"Skipping a checkpoint: {damage}.")
    for key in changed:
        say(f"{key} is now {now[key]}; the checkpoint was saved with {before[key]}.")
    return checkpoint.step


def _require_same_layout(checkpoint: Checkpoint, job: Job, world_size: int) -> None:
    saved = checkpoint.job.strategy
    if zero_stage(saved) is None and zero_stage(job.strategy) is None:
        return
    if (saved, checkpoint.world_size) != (job.strategy, world_size):
        raise UsageError(
            f"{checkpoint.path} was saved by {saved} on {checkpoint.world_size} rank(s) and cannot "
            f"resume as {job.strategy} on {world_size}, because ZeRO keeps a layout of its own "
            "for each stage and rank count."
        )


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict)
        flat.update(_flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value})
    return flat
