"""Which runs a probe makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zdoctor.launch.outcome import Outcome
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import (
    PRECISIONS,
    STRATEGIES,
    UNSHARDED,
    CheckpointSettings,
    DataSettings,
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
    reference: TrainConfig
    runs: list[TrainConfig]
    notes: list[str]
    # Set where a framework's own Trainer makes the runs.
    spec: TrainerSpec | None
    ops: list[str]

    @property
    def has_user_model(self) -> bool:
        """Whether the model is the user's own."""
        return not self.reference.model.is_built_in

    @property
    def modules(self) -> list[str]:
        """What the ranks will import, beyond the engines."""
        adapter = [self.spec.package, _ADAPTERS[self.spec.framework]] if self.spec else []
        return ["zdoctor.probes.worker.runs", *adapter]

    @property
    def packages(self) -> list[str]:
        names = ["torch", *["deepspeed"] * any(j.strategy.startswith("zero") for j in self.runs)]
        if self.spec:
            names.append(self.spec.package.partition(".")[0].replace("_", "-"))
        return names + ["accelerate"] * ("transformers" in names)

    def limits(self, config: TrainConfig, reference: Outcome) -> Limits:
        first_loss = next((event["loss"] for event in reference.of_kind("step")), 0.0)
        limits = limits_for(config.precision, first_loss if self.has_user_model else None)
        precision_name = self.spec.precisions.get(config.precision, "") if self.spec else ""
        if precision_name.endswith("16-true") and "zero" not in config.strategy:
            return limits._replace(parity=limits.parity * HALF_WEIGHTS_FACTOR)
        return limits

    def peak_lr(self, config: TrainConfig) -> float:
        """What the run's rate must reach, a DeepSpeed scheduler's own peak included."""
        scheduler = (config.deepspeed or {}).get("scheduler", {})
        return float(scheduler.get("params", {}).get("warmup_max_lr", config.optimizer.lr))


Settings = TrainConfig | Translation | None


def strategies_for(requested: str | Sequence[str] | None, settings: Settings) -> list[str]:
    if settings and settings.strategy is None and requested is None:
        raise UsageError("the files do not tell which engine the job uses; pass --strategy.")
    default = [settings.strategy] if settings and settings.strategy else STRATEGIES
    return _parse_names("strategy", requested, STRATEGIES, default)


def precisions_for(requested: str | Sequence[str] | None, settings: Settings) -> list[str]:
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
            f"The model and batch are those of {model}, in fp32 at the start, with no dropout and "
            "no running statistics. Every step trains on the same rows of that one batch."
        )
    config = replace(
        config,
        checkpoint=CheckpointSettings(every=SAVE_AT),
        optimizer=replace(config.optimizer, log_norm=True),
    )
    spec, needed_ops = None, []
    runs = [replace(config, strategy=s, precision=p) for s in strategies for p in precisions]
    if isinstance(settings, Translation):
        spec = choose_trainer_spec(settings, config, strategies, on_cpu, notes)
        runs = [run if "zero" in run.strategy else replace(run, deepspeed=None) for run in runs]
        needed_ops = (
            ops.needed_by(settings.setup) if any("zero" in name for name in strategies) else []
        )

    if world_size == 1:
        notes.append("On one rank nothing is sharded or sent, so a pass says little about either.")
    if "fp32" not in precisions:
        notes.append("Half precision is as noisy as a small fault; add fp32 to see those too.")
    if "zero0" in strategies and "fp16" in precisions and not spec:
        notes.append(
            "zero0 runs fp16 with a fixed loss scale of 1: at that stage DeepSpeed 0.20.3 shrinks "
            "the gradients by any other scale."
        )
    reference = replace(
        config, strategy=UNSHARDED, precision="fp32", checkpoint=CheckpointSettings()
    )
    if not (isinstance(settings, TrainConfig) or model):
        # In one piece, so that a fault in accumulation cannot be in both curves.
        reference = replace(
            reference, data=replace(config.data, micro_batch=config.data.global_batch)
        )
    return Plan(reference, runs, notes, spec, needed_ops)


def _parse_names(
    what: str, requested: str | Sequence[str] | None, valid: Sequence[str], default: Sequence[str]
) -> list[str]:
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
