"""Scale a `TrainConfig` down to a probe's length, model and data."""

from __future__ import annotations

import copy
import os
from dataclasses import replace

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import DataSettings, ModelSettings, TrainConfig, ValidationSettings

STEPS = 30
_MAX_WARMUP_STEPS = 5
# Stored checkpoints contain these four names.
_MODEL = "zdoctor.probes.worker.user_model:model"
_LOSS = "zdoctor.probes.worker.user_model:loss"
_BATCHES = "zdoctor.probes.worker.user_model:batches"
_COLLATE = "zdoctor.probes.worker.user_model:collate"
_MAX_USER_MODEL_BATCHES = 4
# A user's model gets a third of the built-in model's learning rate, and an epsilon large enough
# that Adam does not amplify rounding errors.
_USER_MODEL_LR_FACTOR = 1 / 3
_USER_MODEL_EPS = 1e-6


def downscale_config(original: TrainConfig, notes: list[str], has_user_model: bool) -> TrainConfig:
    """Return a zdoctor config cut down to a probe, and append what changed to `notes`."""
    warmup = min(original.optimizer.warmup_steps, _MAX_WARMUP_STEPS)
    config = replace(
        original, steps=STEPS, optimizer=replace(original.optimizer, warmup_steps=warmup)
    )
    if config != original:
        notes.append(
            f"The config's schedule was rescaled to {STEPS} steps, {warmup} of them warm-up."
        )
    config, left_out = _without_custom_parts(config)
    if left_out:
        trained = "the model from --model" if has_user_model else "zdoctor's built-in GPT"
        notes.append(f"The probe trains {trained}, without {', '.join(left_out)}.")
    return config


def with_user_model(config: TrainConfig, path: str, world_size: int, keep_lr: bool) -> TrainConfig:
    """Return `config` set up to train the model and batch of the `--model` factory at `path`.

    Each sample of the dataset is a whole micro-batch, so every world size sees the same
    micro-batches.
    """
    module, _, name = path.rpartition(":")
    if not (module and name):
        raise UsageError(f"--model is {path!r}, but must be package.module:factory.")
    count = min(config.split_batch(world_size)[1], _MAX_USER_MODEL_BATCHES) * world_size
    arguments = {"path": path, "folders": [os.getcwd()]}
    data = DataSettings(None, count, 1, _BATCHES, {**arguments, "count": count})
    config = replace(
        config,
        model=ModelSettings(factory=_MODEL, arguments=arguments, loss=_LOSS),
        data=replace(data, collate=_COLLATE, shuffle=False),
    )
    if keep_lr:
        return config
    optimizer = replace(
        config.optimizer, lr=config.optimizer.lr * _USER_MODEL_LR_FACTOR, eps=_USER_MODEL_EPS
    )
    deepspeed = copy.deepcopy(config.deepspeed)
    if "warmup_max_lr" in (parameters := (deepspeed or {}).get("scheduler", {}).get("params", {})):
        parameters["warmup_max_lr"] *= _USER_MODEL_LR_FACTOR
    return replace(config, optimizer=optimizer, deepspeed=deepspeed)


def _without_custom_parts(config: TrainConfig) -> tuple[TrainConfig, list[str]]:
    """Return `config` without the parts that a probe cannot use, and the names of those parts.

    Dropout in a custom model, data that runs out, or a second scheduler would each make a run
    diverge from its reference.
    """
    data, deepspeed = config.data, config.deepspeed
    has_custom_parts = not config.model.is_built_in or bool(data.factory)
    parts = {
        "the config's model and data": has_custom_parts,
        "its epoch limit": data.epochs,
        "its validation": config.validation.has_data,
        "its callbacks": config.callbacks,
        "TensorBoard": config.tensorboard,
        "DeepSpeed's scheduler": deepspeed and "scheduler" in deepspeed,
    }
    if has_custom_parts:
        data = DataSettings(None, data.global_batch, data.micro_batch)
        config = replace(config, model=ModelSettings())
    config = replace(
        config,
        data=replace(data, epochs=0),
        validation=ValidationSettings(),
        callbacks={},
        tensorboard=False,
        deepspeed=deepspeed and {k: v for k, v in deepspeed.items() if k != "scheduler"},
    )
    return config, [name for name, is_set in parts.items() if is_set]
