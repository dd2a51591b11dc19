"""Which runs a probe makes."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zdoctor.launch.outcome import Outcome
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
from zdoctor.model.stack import TITLES, Stack
from zdoctor.probes import ops, stacks
from zdoctor.probes.limits import HALF_WEIGHTS_FACTOR, Limits, limits_for
from zdoctor.probes.translation import Translation

STEPS = 30
SAVE_AT = 20
_SMALLEST_BATCH = 16
_ACCUMULATION = 2
_LONGEST_WARMUP = 5
_GUEST = "zdoctor.train.examination.guest"
_MOST_GUEST_BATCHES = 4
# A third of the built-in model's rate, and an epsilon that keeps Adam from amplifying rounding.
_GUEST_RATE = 1 / 3
_GUEST_EPS = 1e-6


@dataclass(frozen=True)
class Plan:
    reference: Job
    runs: list[Job]
    notes: list[str]
    # Set where a framework's own Trainer makes the runs.
    stack: Stack | None
    ops: list[str]

    @property
    def has_guest(self) -> bool:
        """Whether the model is the user's own."""
        return not self.reference.model.is_built_in

    @property
    def modules(self) -> list[str]:
        """What the ranks will import, beyond the engines."""
        if self.stack is None:
            return []
        return [self.stack.package, f"zdoctor.train.drivers.{self.stack.framework}"]

    @property
    def packages(self) -> list[str]:
        names = ["torch", *["deepspeed"] * any(j.strategy.startswith("zero") for j in self.runs)]
        if self.stack:
            names.append(self.stack.package.partition(".")[0].replace("_", "-"))
        return names + ["accelerate"] * ("transformers" in names)

    def limits(self, job: Job, reference: Outcome) -> Limits:
        first = next((event["loss"] for event in reference.of_kind("step")), 0.0)
        usual = limits_for(job.precision, first if self.has_guest else None)
        has_half_weights = self.stack and job.precision in self.stack.precisions
        if (
            has_half_weights
            and job.precision != "fp32"
            and job.strategy in ("ddp", "fsdp1", "fsdp2")
        ):
            return usual._replace(parity=usual.parity * HALF_WEIGHTS_FACTOR)
        return usual

    def peak_rate(self, job: Job) -> float:
        """What the run's rate must reach, a DeepSpeed scheduler's own peak included."""
        scheduler = (job.deepspeed or {}).get("scheduler", {})
        return float(scheduler.get("params", {}).get("warmup_max_lr", job.optimizer.lr))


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
    config: Config,
    strategies: list[str],
    precisions: list[str],
    world_size: int,
    on_cpu: bool = True,
    model: str | None = None,
) -> Plan:
    notes: list[str] = []
    if isinstance(config, Job):
        job = _shortened(config, notes, has_guest=bool(model))
    else:
        accumulation = config.accumulation if config else _ACCUMULATION
        micro_batch = math.ceil(_SMALLEST_BATCH / (accumulation * world_size))
        data = DataSettings(None, micro_batch * accumulation * world_size, micro_batch)
        job = replace(config.job if config else Job(), steps=STEPS, data=data)
    job.split_batch(world_size)
    if model:
        job = _with_guest(job, model, world_size, keeps_rate=isinstance(config, Job))
        notes.append(
            f"The model and batch are those of {model}, in fp32 at the start, with no dropout and "
            "no running statistics. Every step trains on the same rows of that one batch."
        )
    job = replace(
        job,
        checkpoint=CheckpointSettings(every=SAVE_AT),
        optimizer=replace(job.optimizer, log_norm=True),
    )
    stack, needed = None, []
    runs = [replace(job, strategy=s, precision=p) for s in strategies for p in precisions]
    if isinstance(config, Translation):
        stack = _stack(config, job, strategies, on_cpu, notes)
        runs = [run if "zero" in run.strategy else replace(run, deepspeed=None) for run in runs]
        needed = ops.needed_by(config.setup) if any("zero" in name for name in strategies) else []

    if world_size == 1:
        notes.append("On one rank nothing is sharded or sent, so a pass says little about either.")
    if "fp32" not in precisions:
        notes.append("Half precision is as noisy as a small fault; add fp32 to see those too.")
    if "zero0" in strategies and "fp16" in precisions and not stack:
        notes.append(
            "zero0 runs fp16 with a fixed loss scale of 1: at that stage DeepSpeed 0.20.3 shrinks "
            "the gradients by any other scale."
        )
    reference = replace(job, strategy=UNSHARDED, precision="fp32", checkpoint=CheckpointSettings())
    if not (isinstance(config, Job) or model):
        # In one piece, so that a fault in accumulation cannot be in both curves.
        reference = replace(reference, data=replace(job.data, micro_batch=job.data.global_batch))
    return Plan(reference, runs, notes, stack, needed)


def _shortened(config: Job, notes: list[str], has_guest: bool) -> Job:
    warmup = min(config.optimizer.warmup_steps, _LONGEST_WARMUP)
    job = replace(config, steps=STEPS, optimizer=replace(config.optimizer, warmup_steps=warmup))
    if job != config:
        notes.append(f"The config's schedule is fitted to {STEPS} steps, {warmup} of them warm-up.")
    job, left_out = _without_own_parts(job)
    if left_out:
        trained = "the model of --model" if has_guest else "zdoctor's own GPT"
        notes.append(f"The probe trains {trained}, without {', '.join(left_out)}.")
    return job


def _with_guest(job: Job, path: str, world_size: int, keeps_rate: bool) -> Job:
    """Each sample is a whole micro-batch, so that every number of ranks sees the same ones."""
    home, _, name = path.rpartition(":")
    if not (home and name):
        raise UsageError(f"--model is {path!r}, and must be package.module:factory.")
    count = min(job.split_batch(world_size)[1], _MOST_GUEST_BATCHES) * world_size
    arguments = {"path": path, "folders": [os.getcwd()]}
    data = DataSettings(None, count, 1, f"{_GUEST}:batches", {**arguments, "count": count})
    job = replace(
        job,
        model=ModelSettings(factory=f"{_GUEST}:model", arguments=arguments, loss=f"{_GUEST}:loss"),
        data=replace(data, collate=f"{_GUEST}:collate", shuffle=False),
    )
    if keeps_rate:
        return job
    optimizer = replace(job.optimizer, lr=job.optimizer.lr * _GUEST_RATE, eps=_GUEST_EPS)
    deepspeed = copy.deepcopy(job.deepspeed)
    if "warmup_max_lr" in (parameters := (deepspeed or {}).get("scheduler", {}).get("params", {})):
        parameters["warmup_max_lr"] *= _GUEST_RATE
    return replace(job, optimizer=optimizer, deepspeed=deepspeed)


def _stack(
    config: Translation, job: Job, strategies: list[str], on_cpu: bool, notes: list[str]
) -> Stack | None:
    """Also notes who trains, and all that is not the setup's own."""
    setup, left_out, stack = config.setup, [*config.left_out], None
    package = stacks.package_of(setup)
    lacking = stacks.lacking(package) if package else []
    if package and not lacking:
        stack = stacks.stack_of(setup, job, on_cpu, left_out)
        title = TITLES[stack.framework]
        notes.append(f"{title[0].upper()}{title[1:]} ran with this setup's settings.")
        is_pure = stack.precisions.get("fp16") == "16-true" and "zero" not in job.strategy
        if is_pure and job.optimizer.name != "sgd":
            notes.append("Warning: in 16-true, Adam's squared gradients underflow; use 16-mixed.")
        lifted = ["fsdp1", "zero"] if stack.framework == "lightning" else ["fsdp"]
        if on_cpu and any(name.startswith(tuple(lifted)) for name in strategies):
            refuser = "Lightning" if stack.framework == "lightning" else "Accelerate"
            notes.append(f"{refuser} refuses this strategy on the CPU; that one check was lifted.")
    else:
        trainer = TITLES.get(setup.framework or "", "your training code")
        why = f", since this Python lacks {' and '.join(lacking)}" * bool(lacking)
        notes.append(
            f"The reference trainer ran with this setup's settings; {trainer} did not run{why}."
        )
        if job.strategy.startswith("fsdp"):
            named = [key for key in (*setup.fsdp, *setup.strategy_arguments) if "." not in key]
            left_out.append("FSDP's own options" + f" ({', '.join(named)})" * bool(named))
    if (on_cpu or not stack) and set(ops.needed_by(setup)) - {"AsyncIO"}:
        left_out.append("DeepSpeed's own optimizer, for torch's")
    own = ["the model", "the data"] * job.model.is_built_in
    own += ["the batch size", "the optimizer's rate, schedule and options", "loggers and folders"]
    notes.append(f"These are the probe's own: {'; '.join(own)}.")
    notes += [f"Left out: {'; '.join(left_out)}."] * bool(left_out)
    notes += [f"The files do not tell: {'; '.join(config.unread)}."] * bool(config.unread)
    return stack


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
