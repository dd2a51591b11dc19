"""Decides at which step a run starts, and rejects a start that would damage earlier work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.run_dir import RunDir, find_checkpoint

# Prefixes of keys that must not change: loading would fail, or silently restore the old value.
_FIXED = (
    *("precision", "model.lora.rank", "model.lora.alpha"),
    *(f"optimizer.{key}" for key in ("name", "momentum", "weight_decay", "beta", "eps")),
    *("optimizer.factory", "optimizer.arguments"),
)
# Any other model is compared with the checkpoint tensor by tensor, once it is built.
_FIXED_IF_BUILT_IN = tuple(
    f"model.{key}" for key in ("layers", "width", "heads", "context", "pretrained", "factory")
)


def require_resume(folder: RunDir, resume: bool) -> None:
    """Raise UsageError if a new run would overwrite checkpoints."""
    if folder.has_checkpoints and not resume:
        raise UsageError(
            f"{folder.path} already holds a run; pass --resume to continue it, "
            "or choose another --output."
        )
    if folder.is_checkpoint:
        raise UsageError(
            f"{folder.path} is a single checkpoint; pass the run's folder as --output."
        )


def steps_completed(
    folder: RunDir, config: TrainConfig, world_size: int, resume: bool, log: Callable[[str], None]
) -> int:
    """Return the step of the checkpoint to resume from, or 0 if there is none yet.

    Logs each setting that differs from the checkpoint's, and raises UsageError for one that must
    not change.
    """
    if not folder.has_checkpoints:
        if resume:
            log(f"{folder.path} has no checkpoint yet, so the run starts at step 1.")
        return 0
    skipped: list[str] = []
    checkpoint = find_checkpoint(folder.path, skipped.append)
    before, now = flatten(asdict(checkpoint.config)), flatten(asdict(config))
    before, now = dict.fromkeys(now) | before, dict.fromkeys(before) | now
    changed = [key for key in now if before[key] != now[key]]
    is_built_in = config.model.is_built_in or checkpoint.config.model.is_built_in
    for key in changed:
        # The checkpoint of an adapter does not hold the weights that it was trained on.
        is_base = config.model.lora and key in ("model.pretrained", "model.factory", "seed")
        is_base = is_base and _base(config) != _base(checkpoint.config)
        if key.startswith(_FIXED) or is_base or (is_built_in and key in _FIXED_IF_BUILT_IN):
            raise UsageError(
                f"{checkpoint.path} was saved with {key} {before[key]}, so it cannot resume "
                f"with {now[key]}."
            )
    for line in skipped:
        log(line)
    if checkpoint.world_size != world_size:
        log(
            f"The number of ranks is now {world_size}; "
            f"the checkpoint was saved with {checkpoint.world_size}."
        )
    for key in changed:
        log(f"{key} is now {now[key]}; the checkpoint was saved with {before[key]}.")
    return checkpoint.step


def _base(config: TrainConfig) -> object:
    """Identify the frozen weights. A folder may have moved, so only its name counts."""
    name = config.model.pretrained
    return Path(name).name if name else (config.model.factory, config.seed)


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to dotted keys, such as "optimizer.lr"."""
    flat = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict)
        flat.update(flatten(value, f"{prefix}{key}.") if is_section else {prefix + key: value})
    return flat
