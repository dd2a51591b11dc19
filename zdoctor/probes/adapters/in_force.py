"""Verifies that a framework's Trainer runs the settings that the probe's report names.

A framework drops in silence an option that its release does not know, so the settings are read back
from the model that it has wrapped.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from zdoctor.train.engines.base import Unsupported


def engine_settings(model: nn.Module) -> dict[str, Any]:
    """Return the strategy of a wrapped model, and its options under the engine's own names."""
    for each in model.modules():
        if hasattr(type(each), "zero_optimization_stage"):
            return _deepspeed(each)
        if isinstance(each, FullyShardedDataParallel):
            return _fsdp1(each)
        if isinstance(each, FSDPModule):
            units = sum(isinstance(inner, FSDPModule) for inner in model.modules())
            return {"strategy": "fsdp2", "auto_wrap": units > 1}
        if isinstance(each, DistributedDataParallel):
            names = ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
            return {"strategy": "ddp", **{name: getattr(each, name) for name in names}}
    return {"strategy": "none"}


def require(asked: dict[str, Any], in_force: dict[str, Any], release: str) -> None:
    """Raise Unsupported if a setting in both has different values. `release` names the Trainer."""
    differences = [
        f"{name}={in_force[name]} instead of {value}"
        for name, value in asked.items()
        if isinstance(value, int | str)
        and name in in_force
        and _normalized(value) != _normalized(in_force[name])
    ]
    if differences:
        raise Unsupported(f"{release} would run with {', '.join(differences)}")


def _normalized(value: object) -> str:
    text = str(value).lower()
    return {"1": "true", "0": "false"}.get(text, text)


def _deepspeed(engine: Any) -> dict[str, Any]:
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    optimizer, parameters = (bool(each) and each.device != "none" for each in offloads)
    half = "bf16" if engine.bfloat16_enabled() else "fp16" if engine.fp16_enabled() else None
    return {
        "strategy": f"zero{int(engine.zero_optimization_stage())}",
        "precision": half or "fp32",
        "offload_optimizer": optimizer,
        "offload_param": parameters,
    }


def _fsdp1(root: Any) -> dict[str, Any]:
    return {
        "strategy": "fsdp1",
        "auto_wrap": len(FullyShardedDataParallel.fsdp_modules(root)) > 1,
        "sharding_strategy": root.sharding_strategy.name,
        "cpu_offload": root.cpu_offload.offload_params,
        "use_orig_params": root._use_orig_params,
        "forward_prefetch": root.forward_prefetch,
        "backward_prefetch": getattr(root.backward_prefetch, "name", "NO_PREFETCH"),
        "limit_all_gathers": root.limit_all_gathers,
    }
