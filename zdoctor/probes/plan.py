"""Decide which runs a probe does, and with which settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zdoctor.environment.devices import missing_packages_message
from zdoctor.launch.outcome import Outcome
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import (
    PRECISIONS,
    STRATEGIES,
    UNSHARDED,
    CheckpointSettings,
    DataSettings,
    LoraSettings,
    TrainConfig,
)
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.probes import ops
from zdoctor.probes.downscale import STEPS, downscale_config, with_user_model
from zdoctor.probes.limits import HALF_WEIGHTS_FACTOR, Limits, limits_for
from zdoctor.probes.trainers import choose_trainer_spec
from zdoctor.probes.translation import Translation

SAVE_AT = 20
_MIN_GLOBAL_BATCH = 16
_ACCUMULATION = 2

_ADAPTERS = {
    "lightning": "zdoctor.probes.adapters.lightning",
    "transformers": "zdoctor.probes.adapters.transformers",
}


@dataclass(frozen=True)
class Plan:
    """The runs of a probe, their unsharded reference, and notes on what was scaled down."""

    reference: TrainConfig
    runs: list[TrainConfig]
    notes: list[str]
    # None if the reference trainer does the runs, and not a framework's Trainer.
    spec: TrainerSpec | None
    ops: list[str]

    @property
    def has_user_model(self) -> bool:
        """Whether the model comes from `--model`."""
        return not self.reference.model.is_built_in

    @property
    def modules(self) -> list[str]:
        """The modules that the ranks will import in addition to the engines."""
        adapter = [self.spec.package, _ADAPTERS[self.spec.framework]] if self.spec else []
        adapter += ["zdoctor.train.models.lora"] * bool(self.reference.model.lora)
        return ["zdoctor.probes.worker.runs", "zdoctor.probes.worker.devices", *adapter]

    @property
    def packages(self) -> list[str]:
        """The distributions that the runs use, whose versions the report lists."""
        names = ["torch", *["deepspeed"] * any(j.strategy.startswith("zero") for j in self.runs)]
        if self.spec:
            names.append(self.spec.package.partition(".")[0].replace("_", "-"))
        names += ["peft"] * bool(self.reference.model.lora)
        return names + ["accelerate"] * ("transformers" in names)

    def limits(self, config: TrainConfig, reference: Outcome) -> Limits:
        """Return the tolerances for the run with `config`."""
        first_loss = next((event["loss"] for event in reference.of_kind("step")), 0.0)
        limits = limits_for(config.precision, first_loss if self.has_user_model else None)
        precision_name = self.spec.precisions.get(config.precision, "") if self.spec else ""
        if precision_name.endswith("16-true") and "zero" not in config.strategy:
            return limits._replace(parity=limits.parity * HALF_WEIGHTS_FACTOR)
        return limits

    def peak_lr(self, config: TrainConfig) -> float:
        """Return the learning rate that the run must reach. A DeepSpeed scheduler may set it."""
        scheduler = (config.deepspeed or {}).get("scheduler", {})
        return float(scheduler.get("params", {}).get("warmup_max_lr", config.optimizer.lr))


# A zdoctor config, the translation of any other setup, or None for the defaults.
Settings = TrainConfig | Translation | None


def strategies_for(requested: str | Sequence[str] | None, settings: Settings) -> list[str]:
    """Return the requested strategies, or else the one in `settings`, or else all of them."""
    if settings and settings.strategy is None and requested is None:
        raise UsageError("the files do not show which engine the job uses; pass --strategy.")
    default = [settings.strategy] if settings and settings.strategy else STRATEGIES
    return _parse_names("strategy", requested, STRATEGIES, default)


def precisions_for(requested: str | Sequence[str] | None, settings: Settings) -> list[str]:
    """Return the requested precisions, or else the one in `settings`, or else the default."""
    config = settings.config if isinstance(settings, Translation) else settings or TrainConfig()
    return _parse_names("precision", requested, PRECISIONS, [config.precision])


def make_plan(
    settings: Settings,
    strategies: list[str],
    precisions: list[str],
    world_size: int,
    on_cpu: bool = True,
    model: str | None = None,
) -> Plan:
    """Plan one run for each pair of strategy and precision, and their common reference."""
    notes: list[str] = []
    if isinstance(settings, TrainConfig):
        config = downscale_config(settings, notes, has_user_model=bool(model))
    else:
        accumulation = settings.accumulation if settings else _ACCUMULATION
        micro_batch = math.ceil(_MIN_GLOBAL_BATCH / (accumulation * world_size))
        data = DataSettings(None, micro_batch * accumulation * world_size, micro_batch)
        config = replace(settings.config if settings else TrainConfig(), steps=STEPS, data=data)
    config.split_batch(world_size)
    if model:
        config = with_user_model(
            config, model, world_size, keep_lr=isinstance(settings, TrainConfig)
        )
        notes.append(
            f"The model and batch come from {model}. The model starts in fp32, with dropout and "
            "running statistics disabled. Every step trains on the same rows of that one batch."
        )
    if config.model.lora and (missing := missing_packages_message("LoRA", ["peft"])):
        config = replace(config, model=replace(config.model, lora=LoraSettings()))
        notes.append(f"The probe trains all weights, since {missing}")
    elif config.model.lora:
        notes.append(
            f"The probe trains a LoRA adapter of rank {config.model.lora.rank} on every linear "
            "layer, without dropout, and loads the saved adapter with PEFT."
        )
    config = replace(
        config,
        checkpoint=CheckpointSettings(every=SAVE_AT, background=config.checkpoint.background),
        optimizer=replace(config.optimizer, log_norm=True),
    )
    spec, needed_ops = None, []
    runs = [replace(config, strategy=s, precision=p) for s in strategies for p in precisions]
    # Frozen weights can stay in bf16 only where the computation is in bf16.
    in_fp32 = replace(config.model, frozen_dtype="fp32")
    runs = [run if run.precision == "bf16" else replace(run, model=in_fp32) for run in runs]
    if isinstance(settings, Translation):
        spec = choose_trainer_spec(settings, config, strategies, precisions, on_cpu, notes)
        runs = [run if "zero" in run.strategy else replace(run, deepspeed=None) for run in runs]
        needed_ops = (
            ops.needed_by(settings.setup) if any("zero" in name for name in strategies) else []
        )

    if world_size == 1:
        notes.append(
            "With only one rank, nothing is sharded or communicated, so a pass says little about "
            "sharding or communication."
        )
    if "fp32" not in precisions:
        notes.append(
            "No run used fp32. Rounding errors in half precision can hide a small numerical bug; "
            f"use --precision {','.join(['fp32', *precisions])} for a stricter comparison."
        )
    if on_cpu and "fp16" in precisions and any("zero" in name for name in strategies):
        notes.append("DeepSpeed rejects fp16 on most CPUs, so the probe patched out that check.")
    if "zero0" in strategies and "fp16" in precisions and not spec:
        notes.append(
            "zero0 runs fp16 with a fixed loss scale of 1, because at ZeRO stage 0 DeepSpeed "
            "0.20.3 shrinks the gradients by the loss scale."
        )
    reference = replace(
        config, model=in_fp32, strategy=UNSHARDED, precision="fp32", checkpoint=CheckpointSettings()
    )
    if not (isinstance(settings, TrainConfig) or model):
        # The reference does not accumulate, so an accumulation bug cannot affect both curves.
        reference = replace(
            reference, data=replace(config.data, micro_batch=config.data.global_batch)
        )
    return Plan(reference, runs, notes, spec, needed_ops)


def _parse_names(
    what: str, requested: str | Sequence[str] | None, valid: Sequence[str], default: Sequence[str]
) -> list[str]:
    """Parse and validate a list or comma-separated string of names, dropping duplicates."""
    if requested is None:
        return list(default)
    names = (
        [name.strip() for name in requested.split(",")]
        if isinstance(requested, str)
        else list(requested)
    )
    for name in names or [""]:
        if name not in valid:
            raise UsageError(f"{name!r} is not a {what}; choose among {', '.join(valid)}.")
    return list(dict.fromkeys(names))
