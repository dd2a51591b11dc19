"""Build the `TrainerSpec` of a Lightning or Transformers setup.

Functions that take `left_out` append to it each setting that the probe cannot pass on.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

from zdoctor.facts import history
from zdoctor.model import effective
from zdoctor.model.object_spec import Call, Imported, Missing, Parts
from zdoctor.model.settings import Section
from zdoctor.model.setup import Setup
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.model.values import Absent, Known, known_or
from zdoctor.parsers.files import folders_above

_STRATEGY_OPTIONS = {
    "ddp": "find_unused_parameters static_graph gradient_as_bucket_view broadcast_buffers "
    "bucket_cap_mb",
    "fsdp1": "sharding_strategy cpu_offload state_dict_type use_orig_params backward_prefetch "
    "forward_prefetch limit_all_gathers mixed_precision",
    "fsdp2": "save_distributed_checkpoint",
}
# Maps each FSDP option, under Accelerate's or the Trainer's name, to the Trainer's name.
_FSDP_OPTIONS = {
    **{name: name for name in ("cpu_offload", "state_dict_type", "use_orig_params")},
    **{name: name for name in ("forward_prefetch", "backward_prefetch", "limit_all_gathers")},
    "activation_checkpointing": "activation_checkpointing",
    "offload_params": "cpu_offload",
}
_ARGUMENTS = {
    "lightning": ("inference_mode", "num_sanity_val_steps"),
    "transformers": (
        *("ddp_find_unused_parameters", "ddp_broadcast_buffers", "ddp_bucket_cap_mb"),
        "restore_callback_states_from_checkpoint",
    ),
}
# Prefixes of arguments that are not listed as left out: the `TrainConfig` carries them over, or
# another note says that the probe replaces them.
_ALREADY_REPORTED = (
    *("strategy", "precision", "devices", "num_nodes", "accelerator", "callbacks", "<", "fsdp"),
    *("gradient_clip", "accumulate_", "gradient_accumulation", "max_grad_norm", "deepspeed"),
    *("bf16", "fp16", "optim", "learning_rate", "lr_", "warmup", "per_device", "weight_decay"),
)
# These would change the number of batches in a step, or run training steps of their own first.
_UNSUPPORTED_CALLBACKS = ("GradientAccumulationScheduler", "BatchSizeFinder", "LearningRateFinder")
_SCHEDULES = ("linear", "cosine", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt")
_TORCH_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")


def package_of(setup: Setup) -> str | None:
    """Return the package whose Trainer would run the probe, or None if there is no adapter."""
    if setup.framework != "lightning":
        return "transformers" if setup.framework == "transformers" else None
    parts = setup.parts() if setup.parts else None
    callees = [each.callee for each in parts.callbacks if isinstance(each, Call)] if parts else []
    # For a config without its script, only the class paths show which package is used.
    names = [parts.base if parts else "", *(each.name for each in callees)]
    uses_old_package = any(name.startswith("pytorch_lightning.") for name in names)
    return "pytorch_lightning" if uses_old_package else "lightning.pytorch"


def missing_packages(package: str) -> list[str]:
    """Return the packages that the Trainer of `package` needs and that are not installed."""
    needed = [package.partition(".")[0], *["accelerate"] * (package == "transformers")]
    return [name for name in needed if find_spec(name) is None]


def build_spec(setup: Setup, config: TrainConfig, on_cpu: bool, left_out: list[str]) -> TrainerSpec:
    """Return the callbacks, arguments and engine options to pass to the setup's Trainer."""
    package, parts = package_of(setup), setup.parts() if setup.parts else Parts("", "", [], {})
    assert package and setup.at
    if parts.trainer not in ("", "Trainer"):
        left_out.append(f"the overrides in {parts.trainer}")
    shared: dict[str, Any] = {
        "folders": [os.getcwd(), *folders_above(setup.at.path)],
        "callbacks": _callbacks(parts, left_out),
        "deepspeed": _deepspeed(setup, config, on_cpu, left_out),
    }
    if package == "transformers":
        return _transformers_spec(setup, config, shared, on_cpu, left_out)

    optimizer = getattr(known_or(effective.optimizer(setup), None), "name", "")
    is_supported = optimizer == "Adam" or (
        optimizer in ("FusedAdam", "DeepSpeedCPUAdam") and not on_cpu
    )
    precision = known_or(setup.precision, "")
    keeps_true_precision = precision.endswith("16-true") or config.strategy.startswith("zero")
    return TrainerSpec(
        "lightning",
        package,
        **shared,
        monitored=[each.name for each in setup.monitored],
        saves_callbacks=known_or(setup.checkpoints, "full") == "full"
        and not isinstance(setup.checkpoints, Absent),
        arguments=_arguments(setup, "lightning.Trainer", left_out),
        options={
            config.strategy: _strategy_options(setup, config.strategy, parts, on_cpu, left_out)
        },
        optimizer=optimizer if is_supported else "AdamW",
        precisions={config.precision: precision}
        if keeps_true_precision and precision.endswith("-true")
        else {},
        weights_only=parts.weights_only,
    )


def _transformers_spec(
    setup: Setup, config: TrainConfig, shared: dict[str, Any], on_cpu: bool, left_out: list[str]
) -> TrainerSpec:
    arguments = _arguments(setup, "transformers.TrainingArguments", left_out)
    for name, usable in (("optim", _TORCH_OPTIMIZERS), ("lr_scheduler_type", _SCHEDULES)):
        if (value := known_or(setup.arguments.text(name), None)) in usable:
            arguments[name] = value
    options = {
        trainer_name: value
        for name, trainer_name in _FSDP_OPTIONS.items()
        if (value := known_or(setup.fsdp[name], None)) is not None
    }
    if isinstance(setup.fsdp_state_dict, Known):
        options["state_dict_type"] = f"{setup.fsdp_state_dict.value.upper()}_STATE_DICT"
    if not known_or(setup.fsdp_wraps_layers, True):
        options["auto_wrap_policy"] = "NO_WRAP"
    _drop_gpu_only_options(options, on_cpu, left_out)
    mode = _sharding(setup, left_out)
    options["reshard_after_forward"] = mode if config.strategy == "fsdp1" else mode == "FULL_SHARD"
    saves = known_or(setup.arguments.text("save_strategy"), "steps") not in ("no", "False")
    return TrainerSpec(
        "transformers",
        "transformers",
        **shared,
        saves_callbacks=saves,
        arguments=arguments,
        options={config.strategy: options},
    )


def _callbacks(parts: Parts, left_out: list[str]) -> list[Call]:
    kept = []
    for each in parts.callbacks:
        if isinstance(each, Missing):
            left_out.append(f"callbacks that depend on {each.needs}")
        elif each.name in _UNSUPPORTED_CALLBACKS:
            left_out.append(f"the callback {each.name}")
        else:
            kept.append(each)
            unknown = [key for key, value in each.keywords.items() if isinstance(value, Missing)]
            left_out += [f"{each.name}'s {', '.join(unknown)}"] * bool(unknown)
    return kept


def _arguments(setup: Setup, owner: str, left_out: list[str]) -> dict[str, Any]:
    """Return the arguments of the class `owner` that the probe passes on."""
    defaults = history.arguments(owner, setup.releases[history.package_of(owner)].version) or {}
    given = {
        name: value.value
        for name in setup.arguments
        if isinstance(value := setup.arguments[name], Known) and value.at and name in defaults
    }
    taken = {name: given[name] for name in _ARGUMENTS[str(setup.framework)] if name in given}
    others = [
        name
        for name, value in given.items()
        if value != defaults[name] and name not in taken and not name.startswith(_ALREADY_REPORTED)
    ]
    left_out += [f"the Trainer's {', '.join(others)}"] * bool(others)
    return {name: value for name, value in taken.items() if not isinstance(value, Section)}


def _strategy_options(
    setup: Setup, strategy: str, parts: Parts, on_cpu: bool, left_out: list[str]
) -> dict[str, Any]:
    if strategy not in _STRATEGY_OPTIONS:
        return {}
    given = {name: value for name, value in parts.strategy.items() if value is not None}
    if given.get("start_method") == "popen":
        del given["start_method"]
    names = _STRATEGY_OPTIONS[strategy].split()
    options = {
        name: given.pop(name) for name in names if _can_instantiate(given.get(name, Missing("")))
    }
    if strategy == "fsdp1":
        options["sharding_strategy"] = _sharding(setup, left_out)
        # The blocks of the probe's model replace the classes that these policies name.
        options["auto_wrap_policy"] = given.pop("auto_wrap_policy", None) is not None
        checkpointing = [
            given.pop(f"activation_checkpointing{end}", None) for end in ("", "_policy")
        ]
        options["activation_checkpointing_policy"] = any(e is not None for e in checkpointing)
        _drop_gpu_only_options(options, on_cpu, left_out)
    left_out += [f"the strategy's {', '.join(given)}"] * bool(given)
    return {name: value for name, value in options.items() if value or name in names}


def _drop_gpu_only_options(options: dict[str, Any], on_cpu: bool, left_out: list[str]) -> None:
    if on_cpu and options.pop("cpu_offload", False):
        left_out.append("FSDP's cpu_offload, which needs a GPU")


def _can_instantiate(spec: Any) -> bool:
    if isinstance(spec, Call):
        parts = [spec.callee, *spec.positional, *spec.keywords.values()]
        return all(map(_can_instantiate, parts))
    return isinstance(spec, int | str | Imported)


def _sharding(setup: Setup, left_out: list[str]) -> str:
    mode = str(known_or(setup.fsdp_sharding, "FULL_SHARD")).upper()
    mode = {"2": "SHARD_GRAD_OP", "3": "NO_SHARD", "1": "FULL_SHARD"}.get(mode, mode)
    if known_or(setup.fsdp.flag("reshard_after_forward"), True) is False:
        return "SHARD_GRAD_OP"
    if mode in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"):
        return mode
    left_out.append(f"FSDP's {mode} (replaced by FULL_SHARD)")
    return "FULL_SHARD"


def _deepspeed(
    setup: Setup, config: TrainConfig, on_cpu: bool, left_out: list[str]
) -> dict[str, Any]:
    """Return the DeepSpeed config keys that decide who builds the optimizer, and which one."""
    names: Collection[str] = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")
    flags = {name: setup.deepspeed.flag(name) for name in names}
    ds_config: dict[str, Any] = {k: v.value for k, v in flags.items() if isinstance(v, Known)}
    if setup.framework == "lightning" and isinstance(setup.accumulation_in_config, Known):
        ds_config["gradient_accumulation_steps"] = 1
    chosen = known_or(effective.optimizer(setup), None)
    name, settings = chosen.name if chosen else "", config.optimizer
    uses_op = setup.framework == "transformers" or not (chosen and chosen.is_torchs)
    if effective.uses_config_optimizer(setup):
        parameters: dict[str, Any] = {"lr": settings.lr, "momentum": settings.momentum}
        if settings.name != "sgd":
            is_adam = name.lower() in ("adam", "adamw")
            uses_op = is_adam and not (chosen and chosen.options.get("torch_adam"))
            parameters = {"lr": settings.lr, "eps": settings.eps, "weight_decay": 0.0}
            parameters["torch_adam"] = on_cpu or not uses_op
            name = name if is_adam else "AdamW"
        ds_config["optimizer"] = {"type": name, "params": parameters}
    elif uses_op and (on_cpu or (setup.framework == "lightning" and "Adam" not in name)):
        # The probe substitutes torch's AdamW, which DeepSpeed must not reject under offload.
        ds_config["zero_force_ds_cpu_optimizer"] = False
    return ds_config
