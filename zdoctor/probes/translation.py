"""Translate a user's `Setup` into the `TrainConfig` that a probe runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from zdoctor.facts import facts
from zdoctor.model import effective
from zdoctor.model.settings import Section, Settings
from zdoctor.model.setup import Setup
from zdoctor.model.train_config import (
    ModelSettings,
    OffloadSettings,
    OptimizerSettings,
    TrainConfig,
)
from zdoctor.model.values import Absent, Known, known_or
from zdoctor.probes.downscale import probed_lora

_ENGINES = {
    "fsdp": "fsdp1",
    "fsdp2": "fsdp2",
    "model-parallel": "fsdp2",
    "ddp": "ddp",
    "other": "ddp",
}
_TRAINERS = ("lightning", "transformers", "espnet")
_ADAMS = ("adam", "adamw", "adamw_torch", "adamw_torch_fused", "fusedadam", "deepspeedcpuadam")
_MAX_ACCUMULATION = 4
_SGD_LR = 0.02
# Flags that are passed on: they change how ZeRO works, but not its numerics or the user's disk.
_ZERO_FLAGS = (
    "overlap_comm",
    "contiguous_gradients",
    "reduce_scatter",
    "allgather_partitions",
    "round_robin_gradients",
    "use_multi_rank_bucket_allreduce",
    "ignore_unused_parameters",
    "stage3_gather_16bit_weights_on_model_save",
    "offload_optimizer.pin_memory",
    "offload_param.pin_memory",
)
_LOSS_SCALE = {
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
_WARMUPS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
# Prefixes of the DeepSpeed keys that the probe sets from its own `TrainConfig`.
_TRANSLATED = (
    "train_",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer.",
    "fp16.enabled",
    *(f"fp16.{name}" for name in _LOSS_SCALE),
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    "bf16.enabled",
    "bfloat16.enabled",
    "zero_optimization.stage",
    "zero_optimization.offload_optimizer.nvme_path",
    "zero_optimization.offload_param.nvme_path",
    "zero_optimization.offload_optimizer.device",
    "zero_optimization.offload_param.device",
)


@dataclass(frozen=True)
class Translation:
    """The probe's settings for one setup, and what could not be carried over.

    Two translations are equal if they have the same config, strategy and accumulation.
    """

    config: TrainConfig
    # None if the files do not name one. The user must then pass --strategy.
    strategy: str | None
    accumulation: int
    setup: Setup = field(compare=False)
    left_out: list[str] = field(compare=False)
    # The settings that the files do not give, each with the value that the probe uses.
    assumed: list[str] = field(compare=False)
    # The names of those that they do give.
    read: list[str] = field(compare=False)


def translate(setup: Setup) -> Translation:
    """Carry over the setup's strategy, precision, optimizer, clipping and accumulation."""
    values, certain = effective.likely_values(setup), effective.describe(setup).values
    left_out: list[str] = []
    assumed: list[str] = []
    read: list[str] = []

    def known(name: str, default: Any, description: str) -> Any:
        if isinstance(value := values[name], Known):
            if isinstance(certain[name], Known):
                read.append(name)
            else:
                assumed.append(f"the {name} (the framework's default, {value.value}, is used)")
            return value.value
        assumed.append(f"the {name} ({description} is used)")
        return default

    precision = _precision(known("precision", "fp32", "fp32"), left_out)
    optimizer = _optimizer(known("optimizer", "AdamW", "AdamW"), left_out)
    algorithm, _, amount = known("clipping", "norm 1", "a norm of 1").partition(" ")
    norm, value = (float(amount) if algorithm == kind else 0.0 for kind in ("norm", "value"))
    optimizer = replace(optimizer, clip_norm=norm, clip_value=value)
    if optimizer.name == "sgd":
        # Tight clipping shrinks SGD's steps, unlike Adam's. Compensate, or the loss stays flat.
        optimizer = replace(optimizer, lr=_SGD_LR / min(1, norm or 1, 100 * value or 1))
        if setup.framework == "transformers" and not effective.uses_config_optimizer(setup):
            # The Transformers Trainer builds SGD without momentum.
            optimizer = replace(optimizer, momentum=0.0, lr=optimizer.lr * 5)
    configured = max(known("accumulation", 2, "2"), 1)

    strategy = _strategy(setup)
    if strategy and not _has_default_engine(setup):
        read.insert(0, "strategy")
    elif strategy:
        assumed.append("the strategy (the framework's default, DDP, is used)")
    if strategy is None and setup.framework == "transformers" and _names_no_engine(setup):
        strategy = "ddp"
        assumed.append("the launcher (plain DDP is used)")
    config = TrainConfig(strategy or "ddp", precision, optimizer=optimizer)
    adapter = known_or(setup.model.adapter, None)
    if adapter and (method := known_or(adapter.method, "lora")) == "lora":
        config = replace(config, model=ModelSettings(lora=probed_lora(known_or(adapter.rank, 0))))
    elif adapter:
        left_out.append(f"the {method} adapter (all weights train)")
    if known_or(setup.model.quantization, None):
        left_out.append("quantization")
    if strategy and strategy.startswith("zero"):
        config = _with_deepspeed(config, setup, left_out)
    if configured > _MAX_ACCUMULATION:
        left_out.append(
            f"most gradient accumulation (cut from {configured} steps to {_MAX_ACCUMULATION})"
        )
    return Translation(
        config, strategy, min(configured, _MAX_ACCUMULATION), setup, left_out, assumed, read
    )


def _strategy(setup: Setup) -> str | None:
    if _has_default_engine(setup) and setup.framework in _TRAINERS:
        # A config with no argument of a Trainer may be meant for other code, as litgpt's are.
        is_understood = setup.has_script or any(e.at for e in _stated(setup.arguments))
        return "ddp" if is_understood else None
    if (engine := known_or(setup.engine, None)) != "deepspeed":
        return _ENGINES.get(engine)
    stage = known_or(setup.zero_stage, None)
    return f"zero{stage}" if stage in range(4) else None


def _has_default_engine(setup: Setup) -> bool:
    engine = setup.engine
    is_default = isinstance(engine, Known) and engine.value == "ddp" and not engine.at
    return is_default or isinstance(engine, Absent)


def _stated(settings: Settings) -> list[Known[Any]]:
    return [value for key in settings if isinstance(value := settings[key], Known)]


def _names_no_engine(setup: Setup) -> bool:
    values = (setup.arguments[name] for name in ("deepspeed", "fsdp"))
    return all(isinstance(each, Absent) or not known_or(each, True) for each in values)


def _precision(name: str, left_out: list[str]) -> str:
    if "bf16" in name:
        return "bf16"
    if "16" in name or name == "autocast":
        return "fp16"
    if "32" not in name:
        left_out.append(f"the precision {name} (replaced by fp32)")
    return "fp32"


def _optimizer(name: str, left_out: list[str]) -> OptimizerSettings:
    """Return SGD or AdamW without weight decay, where all Adam variants take the same steps."""
    if name.lower().rpartition(".")[2] == "sgd":
        return OptimizerSettings(name="sgd", weight_decay=0.0)
    if name.lower().rpartition(".")[2] not in _ADAMS:
        left_out.append(f"the optimizer {name} (replaced by torch's AdamW)")
    return OptimizerSettings(weight_decay=0.0)


def _with_deepspeed(config: TrainConfig, setup: Setup, left_out: list[str]) -> TrainConfig:
    """Return `config` with the setup's offload, ZeRO flags, loss scale and scheduler."""
    ds_config, stage = setup.deepspeed, int(config.strategy[-1])
    devices = [
        known_or(ds_config[f"zero_optimization.offload_{n}.device"], None)
        for n in ("optimizer", "param")
    ]
    if "nvme" in devices:
        left_out.append("NVMe offload (replaced by CPU offload)")
    offload = OffloadSettings(
        bool(stage and known_or(setup.offloads_optimizer, False)),
        stage == 3 and devices[1] in ("cpu", "nvme"),
    )
    flags = {f"zero_optimization.{name}": _zero_flag(setup, name) for name in _ZERO_FLAGS}
    passed: dict[str, Any] = {"zero_optimization": {}}
    for key, flag in flags.items():
        _, section, name = f"{key}.".split(".")[:3]
        if flag is not None and not name:
            passed["zero_optimization"][section] = flag
        elif flag and getattr(offload, "optimizer" if "optimizer" in section else "parameters"):
            passed["zero_optimization"][section] = {name: flag}
    if config.precision == "fp16":
        scale = {
            key: known_or(ds_config.number(f"fp16.{key}"), v) for key, v in _LOSS_SCALE.items()
        }
        passed["fp16"] = {key: int(v) if v == int(v) else v for key, v in scale.items()}
    if scheduler := _scheduler(setup, config):
        passed["scheduler"] = scheduler
    taken = (*_TRANSLATED, *flags, *(["scheduler."] if scheduler else []))
    others = [
        key.partition(".")[0] if not key.startswith(("zero_optimization.", "fp16.")) else key
        for key in ds_config
        if not isinstance(known_or(ds_config[key], None), Section)
        and (not key.startswith(taken) or ("stage3" in key and key not in flags))
    ]
    if others:
        left_out.append(f"DeepSpeed's {', '.join(dict.fromkeys(others))}")
    if ds_config.unseen.keys() & {"", "zero_optimization"}:
        left_out.append("the part of DeepSpeed's config that is only known at run time")
    return replace(config, offload=offload, deepspeed=passed)


def _zero_flag(setup: Setup, name: str) -> bool | None:
    """Return a `zero_optimization` flag from the config, or else from Lightning's strategy."""
    fallback = None
    if setup.framework == "lightning" and setup.config_given_at is None:
        default = facts("lightning")["deepspeed_strategy"].get(name)
        fallback = known_or(setup.strategy_arguments.flag(name), default)
    found: bool | None = known_or(setup.deepspeed.flag(f"zero_optimization.{name}"), fallback)
    return found


def _scheduler(setup: Setup, config: TrainConfig) -> dict[str, Any] | None:
    """Return the setup's DeepSpeed warm-up scheduler, rescaled to the probe's length.

    If its peak is below the optimizer's learning rate, it stays below by the same factor.
    """
    schedule = known_or(setup.config_schedule, None)
    if not (schedule and schedule.name in _WARMUPS and effective.uses_config_schedule(setup)):
        return None
    parameters: dict[str, float] = {"warmup_num_steps": config.optimizer.warmup_steps}
    if schedule.name != "WarmupLR":
        parameters["total_num_steps"] = config.steps
    if schedule.name != "WarmupCosineLR":
        chosen = known_or(effective.optimizer(setup), None)
        configured = known_or(chosen.lr, None) if chosen else None
        ratio = min(known_or(schedule.peak, configured) / configured, 1) if configured else 1
        parameters.update(warmup_min_lr=0, warmup_max_lr=config.optimizer.lr * ratio)
    return {"type": schedule.name, "params": parameters}
