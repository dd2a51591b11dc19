"""Passes FSDP's options to any release of the Transformers Trainer, and reads them back."""

from __future__ import annotations

import os
from typing import Any

import transformers

from zdoctor.model.versions import at_least
from zdoctor.probes.adapters.base import AdapterContext

# Earlier releases take the sharding strategy, offload and wrapping as words in `fsdp`.
_ALL_IN_CONFIG_FROM = "5.10"
# The variables in which `accelerate launch` passes options that `fsdp_config` may not: the FSDP1
# sharding strategy in any release, and the others in Transformers 4.
_VARIABLES = {
    "sharding_strategy": "FSDP_SHARDING_STRATEGY",
    "version": "FSDP_VERSION",
    "state_dict_type": "FSDP_STATE_DICT_TYPE",
    "reshard_after_forward": "FSDP_RESHARD_AFTER_FORWARD",
}


def options(context: AdapterContext) -> dict[str, Any]:
    """Return the user's options for the probe's model, as the newest `fsdp_config` names them."""
    strategy = context.config.strategy
    found = {**context.spec.options.get(strategy, {}), "version": int(strategy[-1])}
    found["transformer_layer_cls_to_wrap"] = sorted(c.__name__ for c in context.block_classes)
    if not context.block_classes:
        found["auto_wrap_policy"] = "NO_WRAP"
    if context.world.device.type == "cpu":
        found["sync_module_states"] = False
    return found


def arguments(context: AdapterContext) -> dict[str, Any]:
    """Return `fsdp` and `fsdp_config`, and set Accelerate's variables."""
    config, settings = options(context), asked(context)
    os.environ.update({name: str(settings[k]) for k, name in _VARIABLES.items() if k in settings})
    if at_least(transformers.__version__, _ALL_IN_CONFIG_FROM):
        return {"fsdp": True, "fsdp_config": config}
    words = [settings.get("sharding_strategy", "full_shard").lower()]
    words += ["auto_wrap"] * settings["auto_wrap"] + ["offload"] * bool(config.get("cpu_offload"))
    return {"fsdp": " ".join(words), "fsdp_config": config}


def asked(context: AdapterContext) -> dict[str, Any]:
    """Return the options under the names that `in_force` and `plugin_settings` use."""
    found = options(context)
    found["auto_wrap"] = found.get("auto_wrap_policy") != "NO_WRAP"
    if found["version"] == 1 and "reshard_after_forward" in found:
        found["sharding_strategy"] = found.pop("reshard_after_forward")
    return found


def plugin_settings(plugin: Any) -> dict[str, Any]:
    """Return the options of Accelerate's FSDP plugin that the wrapped model does not show."""
    found = {
        "state_dict_type": plugin.state_dict_type.name,
        "activation_checkpointing": bool(plugin.activation_checkpointing),
    }
    if getattr(plugin, "fsdp_version", 1) == 2:
        found["reshard_after_forward"] = plugin.reshard_after_forward
        found["cpu_offload"] = type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    return found
