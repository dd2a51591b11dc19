"""Scale a `TrainConfig` down to a probe's length, model and data."""

from __future__ import annotations

import copy
import os
from dataclasses import replace

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import (
    DataSettings,
    LoraSettings,
    ModelSettings,
    TrainConfig,
    ValidationSettings,
)
from zdoctor.train.text_files import is_tokenized_ahead

STEPS = 30
_MAX_WARMUP_STEPS = 5
# With less, the untrained model learns too little, and more would exceed its width.
_LORA_RANKS = 8, 32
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
    warmup = min(original.with_steps(STEPS).optimizer.warmup_steps, _MAX_WARMUP_STEPS)
    config = replace(
        original, steps=STEPS, optimizer=replace(original.optimizer, warmup_steps=warmup)
    )
    if config != original:
        notes.append(
            f"The config's schedule was rescaled to {STEPS} steps, {warmup} of them warm-up."
        )
    if config.zdoctor > 1 and config.model.pretrained:
        lr = max(config.optimizer.lr, TrainConfig().optimizer.lr)
        config = replace(config, optimizer=replace(config.optimizer, lr=lr))
        notes.append(f"The learning rate is {lr:g}, since the probe's model starts untrained.")
    config, left_out = _without_custom_parts(config)
    if left_out:
        trained = "the model from --model" if has_user_model else "zdoctor's built-in GPT"
        notes.append(f"The probe trains {trained}, without {', '.join(left_out)}.")
    return config


def probed_lora(rank: int) -> LoraSettings:
    """Return the adapter for the built-in GPT. It has no dropout, so that runs can be compared."""
    return LoraSettings(min(max(rank, _LORA_RANKS[0]), _LORA_RANKS[1]))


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
    model, data, deepspeed = config.model, config.data, config.deepspeed
    has_custom_parts = not config.model.is_built_in or bool(data.factory)
    has_custom_parts = has_custom_parts or is_tokenized_ahead(
        replace(config, data=replace(data, epochs=0)), "data"
    )
    parts = {
        "the config's model and data": has_custom_parts,
        "its epoch limit": data.epochs,
        "its validation": config.validation.has_data,
        "its callbacks": config.callbacks,
        "TensorBoard": config.tensorboard,
        "its other trackers": config.wandb or config.mlflow,
        "its scheduler": config.optimizer.scheduler,
        "DeepSpeed's scheduler": deepspeed and "scheduler" in deepspeed,
    }
    if has_custom_parts:
        data = DataSettings(None, data.global_batch, data.micro_batch)
        config = replace(config, model=ModelSettings())
    lora = probed_lora(model.lora.rank) if model.lora else LoraSettings()
    config = replace(
        config,
        model=replace(config.model, lora=lora, frozen_dtype=model.frozen_dtype),
        optimizer=replace(config.optimizer, scheduler=None, scheduler_arguments={}),
        wandb=False,
        mlflow=False,
        data=replace(data, epochs=0),
        validation=ValidationSettings(),
        callbacks={},
        tensorboard=False,
        deepspeed=deepspeed and {k: v for k, v in deepspeed.items() if k != "scheduler"},
    )
    return config, [name for name, is_set in parts.items() if is_set]
