"""Builds the config that the trainer passes to `deepspeed.initialize`."""

from typing import Any

from zdoctor.model.train_config import INITIAL_SCALE_POWER, TrainConfig, zero_sizes, zero_stage


def deepspeed_config(config: TrainConfig, world_size: int, parameter_count: int) -> dict[str, Any]:
    """Return the user's DeepSpeed settings, merged over the trainer's defaults."""
    user_config = dict(config.deepspeed or {})
    if "bfloat16" in user_config:
        user_config["bf16"] = user_config.pop("bfloat16")
    defaults = _trainer_defaults(config, world_size, parameter_count)
    ds_config = _deep_merge(defaults, user_config)
    # A probe runs one config at several stages and precisions, so the trainer's values win here.
    for section, key in (("zero_optimization", "stage"), ("fp16", "enabled"), ("bf16", "enabled")):
        ds_config[section][key] = defaults[section][key]
    if str((scheduler := ds_config.get("scheduler") or {}).get("type")).startswith("Warmup"):
        lengths = {"warmup_num_steps": config.optimizer.warmup_steps}
        lengths |= {} if scheduler["type"] == "WarmupLR" else {"total_num_steps": config.steps}
        ds_config["scheduler"] = _deep_merge({"params": lengths}, scheduler)
    if zero_stage(config.strategy) == 0:
        # At stage 0, DeepSpeed 0.20.3 divides the gradients by a scale that it never applied to
        # the loss. Only a fixed scale of 1 is correct there.
        ds_config["fp16"]["loss_scale"] = 1
    return ds_config


def _deep_merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if not isinstance(base.get(key), dict):
            merged[key] = value
        elif isinstance(value, dict):
            merged[key] = _deep_merge(base[key], value)
    return merged


def _trainer_defaults(config: TrainConfig, world_size: int, parameter_count: int) -> dict[str, Any]:
    micro_batch, accumulation = config.split_batch(world_size)
    return {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation,
        # Always set: without the key, DeepSpeed 0.19.3 and later clip at 1.0.
        "gradient_clipping": config.optimizer.clip_norm,
        # SGD is not on DeepSpeed's list of tested optimizers, though it too is elementwise.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": config.precision == "bf16"},
        "fp16": {"enabled": config.precision == "fp16", "initial_scale_power": INITIAL_SCALE_POWER},
        "zero_optimization": {
            "stage": zero_stage(config.strategy),
            **zero_sizes(parameter_count),
            **({"offload_optimizer": {"device": "cpu"}} if config.offload.optimizer else {}),
            **({"offload_param": {"device": "cpu"}} if config.offload.parameters else {}),
        },
    }
