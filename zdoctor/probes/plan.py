"""Which runs a probe makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zdoctor.model.errors import UsageError
from zdoctor.model.job import (
    PRECISIONS,
    STRATEGIES,
    UNSHARDED,
    CheckpointSettings,
    DataSettings,
    Job,
    ModelSettings,
    ValidationSettings,
)
from zdoctor.probes.translation import Translation

STEPS = 30
SAVE_AT = 20
_SMALLEST_BATCH = 16
_ACCUMULATION = 2
_LONGEST_WARMUP = 5


@dataclass(frozen=True)
class Plan:
    reference: Job
    runs: list[Job]
    notes: list[str]


Config = Job | Translation | None


def strategies_for(asked: str | Sequence[str] | None, config: Config) -> list[str]:
    if config and config.strategy is None and asked is None:
        raise UsageError("the files do not tell which engine the job uses; pass --strategy.")
    default = [config.strategy] if config and config.strategy else STRATEGIES
    return _names("strategy", asked, STRATEGIES, default)


def precisions_for(asked: str | Sequence[str] | None, config: Config) -> list[str]:
    job = config.job if isinstance(config, Translation) else config or Job()
    return _names("precision", asked, PRECISIONS, [job.precision])


def make_plan(
    config: Config, strategies: list[str], precisions: list[str], world_size: int
) -> Plan:
    notes: list[str] = []
    if not isinstance(config, Job):
        accumulation = config.accumulation if config else _ACCUMULATION
        micro_batch = math.ceil(_SMALLEST_BATCH / (accumulation * world_size))
        data = DataSettings(None, micro_batch * accumulation * world_size, micro_batch)
        job = replace(config.job if config else Job(), steps=STEPS, data=data)
        notes += config.notes if config else []
    else:
        warmup = min(config.optimizer.warmup_steps, _LONGEST_WARMUP)
        job = replace(config, steps=STEPS, optimizer=replace(config.optimizer, warmup_steps=warmup))
        if job != config:
            notes.append(
                f"The config's schedule is fitted to {STEPS} steps, {warmup} of them warm-up."
            )
        job, left_out = _without_own_parts(job)
        if left_out:
            notes.append(f"The probe trains zdoctor's own GPT, without {', '.join(left_out)}.")
    job.split_batch(world_size)
    job = replace(
        job,
        checkpoint=CheckpointSettings(every=SAVE_AT),
        optimizer=replace(job.optimizer, log_norm=True),
    )
    if world_size == 1:
        notes.append("On one rank nothing is sharded or sent, so a pass says little about either.")
    if "fp32" not in precisions:
        notes.append("Half precision is as noisy as a small fault; add fp32 to see those too.")
    if "zero0" in strategies and "fp16" in precisions:
        notes.append(
            "zero0 runs fp16 with a fixed loss scale of 1: at that stage DeepSpeed 0.20.3 shrinks "
            "the gradients by any other scale."
        )
    reference = replace(job, strategy=UNSHARDED, precision="fp32", checkpoint=CheckpointSettings())
    if not isinstance(config, Job):
        # In one piece, so that a fault in accumulation cannot be in both curves.
        reference = replace(reference, data=replace(job.data, micro_batch=job.data.global_batch))
    runs = [replace(job, strategy=s, precision=p) for s in strategies for p in precisions]
    return Plan(reference, runs, notes)


def _without_own_parts(job: Job) -> tuple[Job, list[str]]:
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


def _names(
    what: str, asked: str | Sequence[str] | None, valid: Sequence[str], default: Sequence[str]
) -> list[str]:
    if asked is None:
        return list(default)
    names = [name.strip() for name in asked.split(",")] if isinstance(asked, str) else list(asked)
    for name in names or [""]:
        if name not in valid:
            raise UsageError(f"{name!r} is not a {what}; choose among {', '.join(valid)}.")
    return list(dict.fromkeys(names))
