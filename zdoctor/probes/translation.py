"""Turns a user's setup into the job that a probe runs, and lists what did not carry over."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zdoctor.model.effective import describe
from zdoctor.model.job import Job, OffloadSettings, OptimizerSettings
from zdoctor.model.settings import Section
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Value

_ENGINES = {
    "fsdp": "fsdp1",
    "fsdp2": "fsdp2",
    "model-parallel": "fsdp2",
    "ddp": "ddp",
    "other": "ddp",
}
_TRAINERS = {
    "lightning": "Lightning's Trainer and your callbacks",
    "transformers": "the Transformers Trainer and your callbacks",
    "espnet": "ESPnet's trainer",
}
_MOST_ACCUMULATION = 4
_SGD_RATE = 0.1
# The switches that change how ZeRO works, and neither its numbers nor anything on the disk.
_PASSED_ON = (
    "overlap_comm",
    "contiguous_gradients",
    "reduce_scatter",
    "allgather_partitions",
    "round_robin_gradients",
    "use_multi_rank_bucket_allreduce",
)
# The job has these as settings of its own.
_TRANSLATED = (
    "train_",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer.",
    "fp16.enabled",
    "bf16.enabled",
    "bfloat16.enabled",
    "zero_optimization.stage",
    "zero_optimization.offload_optimizer.device",
    "zero_optimization.offload_param.device",
)


@dataclass(frozen=True)
class Translation:
    job: Job
    # None where the files do not say, so that only --strategy can.
    strategy: str | None
    accumulation: int
    notes: list[str]


def translate(setup: Setup) -> Translation:
    values = describe(setup).values
    left_out: list[str] = []
    unread: list[str] = []

    def known(name: str, default: Any, instead: str) -> Any:
        if isinstance(value := values[name], Known):
            return value.value
        unread.append(f"the {name} ({instead} is used)")
        return default

    precision = _precision(known("precision", "fp32", "fp32"), left_out)
    optimizer = _optimizer(known("optimizer", "AdamW", "AdamW"), left_out)
    how, _, amount = known("clipping", "norm 1", "a norm of 1").partition(" ")
    norm, value = (float(amount) if how == kind else 0.0 for kind in ("norm", "value"))
    optimizer = replace(optimizer, clip_norm=norm, clip_value=value)
    if optimizer.name == "sgd":
        # Unlike Adam's, its steps shrink with tight clipping, and the loss would stay flat.
        optimizer = replace(optimizer, lr=_SGD_RATE / min(1, norm or 1, 100 * value or 1))
    asked = max(known("accumulation", 2, "2"), 1)

    strategy = _strategy(setup)
    job = Job(strategy or "ddp", precision, optimizer=optimizer)
    if strategy and strategy.startswith("zero"):
        job = _with_deepspeed(job, setup, left_out)
    mode = _or(setup.fsdp_sharding, "FULL_SHARD")
    if strategy in ("fsdp1", "fsdp2"):
        left_out.append("FSDP's own options" + f", {mode} among them" * ("FULL" not in mode))

    trainer = _TRAINERS.get(setup.framework or "", "your training code")
    scaled = [
        "the model",
        "the data",
        "the batch size",
        "the optimizer's rate, schedule and options",
    ]
    scaled += [f"the accumulation, cut from {asked} steps"] * (asked > _MOST_ACCUMULATION)
    notes = [
        f"The reference trainer ran with this setup's settings; {trainer} did not run.",
        f"These are the probe's own: {'; '.join(scaled)}.",
        *[f"Left out: {'; '.join(left_out)}."] * bool(left_out),
        *[f"The files do not tell: {'; '.join(unread)}."] * bool(unread),
    ]
    return Translation(job, strategy, min(asked, _MOST_ACCUMULATION), notes)


def _or(value: Value[Any], default: Any) -> Any:
    return value.value if isinstance(value, Known) else default


def _strategy(setup: Setup) -> str | None:
    if isinstance(setup.engine, Absent):
        return "ddp" if setup.framework in _TRAINERS else None
    if (engine := _or(setup.engine, None)) != "deepspeed":
        return _ENGINES.get(engine)
    stage = _or(setup.zero_stage, None)
    return f"zero{stage}" if stage in range(4) else None


def _precision(name: str, left_out: list[str]) -> str:
    if "bf16" in name:
        return "bf16"
    if "16" in name or name == "autocast":
        return "fp16"
    if "32" not in name:
        left_out.append(f"the precision {name}, for fp32")
    return "fp32"


def _optimizer(name: str, left_out: list[str]) -> OptimizerSettings:
    if name.lower().rpartition(".")[2] == "sgd":
        return OptimizerSettings(name="sgd")
    if name.lower().rpartition(".")[2] not in ("adamw", "adamw_torch", "adamw_torch_fused"):
        left_out.append(f"the optimizer {name}, for torch's AdamW")
    return OptimizerSettings()


def _with_deepspeed(job: Job, setup: Setup, left_out: list[str]) -> Job:
    config, stage = setup.deepspeed, int(job.strategy[-1])
    devices = [
        _or(config[f"zero_optimization.offload_{n}.device"], None) for n in ("optimizer", "param")
    ]
    if "nvme" in devices:
        left_out.append("NVMe offload, for offload to the host")
    offload = OffloadSettings(
        bool(stage and _or(setup.offloads_optimizer, False)),
        stage == 3 and devices[1] in ("cpu", "nvme"),
    )
    flags = {name: config.flag(f"zero_optimization.{name}") for name in _PASSED_ON}
    zero = {name: flag.value for name, flag in flags.items() if isinstance(flag, Known)}
    taken = (*_TRANSLATED, *(f"zero_optimization.{name}" for name in zero))
    others = [
        key.partition(".")[0] if not key.startswith(("zero_optimization.", "fp16.")) else key
        for key in config
        if not isinstance(_or(config[key], None), Section)
        and (not key.startswith(taken) or "stage3" in key)
    ]
    if others:
        left_out.append(f"DeepSpeed's {', '.join(dict.fromkeys(others))}")
    if config.unseen.keys() & {"", "zero_optimization"}:
        left_out.append("the part of DeepSpeed's config that only a run would give")
    return replace(job, offload=offload, deepspeed={"zero_optimization": zero} if zero else None)
