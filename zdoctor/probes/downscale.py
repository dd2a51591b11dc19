"""Fits a job to a probe: its length, its model and its data."""

from __future__ import annotations

import copy
import os
from dataclasses import replace

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import DataSettings, ModelSettings, TrainConfig, ValidationSettings

STEPS = 30
_LONGEST_WARMUP = 5
_MODEL = "zdoctor.probes.worker.user_model:model"
_LOSS = "zdoctor.probes.worker.user_model:loss"
_BATCHES = "zdoctor.probes.worker.user_model:batches"
_COLLATE = "zdoctor.probes.worker.user_model:collate"
_MOST_USER_MODEL_BATCHES = 4
# A third of the built-in model's rate, and an epsilon that keeps Adam from amplifying rounding.
_USER_MODEL_LR_FACTOR = 1 / 3
_USER_MODEL_EPS = 1e-6


def shortened(config: TrainConfig, notes: list[str], has_user_model: bool) -> TrainConfig:
    warmup = min(config.optimizer.warmup_steps, _LONGEST_WARMUP)
    job = replace(config, steps=STEPS, optimizer=replace(config.optimizer, warmup_steps=warmup))
    if job != config:
        notes.append(f"The config's schedule is fitted to {STEPS} steps, {warmup} of them warm-up.")
    job, left_out = _without_own_parts(job)
    if left_out:
        trained = "the model of --model" if has_user_model else "zdoctor's own GPT"
        notes.append(f"The probe trains {trained}, without {', '.join(left_out)}.")
    return job


def with_user_model(job: TrainConfig, path: str, world_size: int, keeps_rate: bool) -> TrainConfig:
    """Each sample is a whole micro-batch, so that every number of ranks sees the same ones."""
    home, _, name = path.rpartition(":")
    if not (home and name):
        raise UsageError(f"--model is {path!r}, and must be package.module:factory.")
    count = min(job.split_batch(world_size)[1], _MOST_USER_MODEL_BATCHES) * world_size
    arguments = {"path": path, "folders": [os.getcwd()]}
    data = DataSettings(None, count, 1, _BATCHES, {**arguments, "count": count})
    job = replace(
        job,
        model=ModelSettings(factory=_MODEL, arguments=arguments, loss=_LOSS),
        data=replace(data, collate=_COLLATE, shuffle=False),
    )
    if keeps_rate:
        return job
    optimizer = replace(
        job.optimizer, lr=job.optimizer.lr * _USER_MODEL_LR_FACTOR, eps=_USER_MODEL_EPS
    )
    deepspeed = copy.deepcopy(job.deepspeed)
    if "warmup_max_lr" in (parameters := (deepspeed or {}).get("scheduler", {}).get("params", {})):
        parameters["warmup_max_lr"] *= _USER_MODEL_LR_FACTOR
    return replace(job, optimizer=optimizer, deepspeed=deepspeed)


def _without_own_parts(job: TrainConfig) -> tuple[TrainConfig, list[str]]:
    """Dropout, data that runs out or a second schedule would each part a run from its reference."""
    data, deepspeed = job.data, job.deepspeed
    is_own = not job.model.is_built_in or bool(data.factory)
    parts = {
        "the config's model and data": is_own,
        "its limit on epochs": data.epochs,
        "its validation": job.validation.has_data,
        "its callbacks": job.callbacks,
        "TensorBoard": job.tensorboard,
        "DeepSpeed's scheduler": deepspeed and "scheduler" in deepspeed,
    }
    if is_own:
        data = DataSettings(None, data.global_batch, data.micro_batch)
        job = replace(job, model=ModelSettings())
    job = replace(
        job,
        data=replace(data, epochs=0),
        validation=ValidationSettings(),
        callbacks={},
        tensorboard=False,
        deepspeed=deepspeed and {k: v for k, v in deepspeed.items() if k != "scheduler"},
    )
    return job, [name for name, is_there in parts.items() if is_there]
