"""Build the strategy, precision, clipping and optimizer for Lightning's Trainer."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from zdoctor.instrument.world import World
from zdoctor.model.train_config import UNSHARDED, zero_stage
from zdoctor.probes.adapters import instantiate
from zdoctor.probes.adapters.base import AdapterContext

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_POLICIES = ("auto_wrap_policy", "activation_checkpointing_policy")


def trainer_arguments(context: AdapterContext, lightning: Any) -> dict[str, Any]:
    config, world, clipping = context.config, context.world, context.config.optimizer
    devices = min(int(os.environ["LOCAL_WORLD_SIZE"]), world.size)
    base = import_module(f"{context.spec.package}.plugins.environments").LightningEnvironment
    arguments = {
        "accelerator": world.device.type,
        "devices": devices,
        "num_nodes": world.size // devices,
        "strategy": _strategy(context, lightning.strategies),
        "plugins": [
            type("ProbeEnvironment", (_ExternalLaunchEnvironment, base), {})(world, devices)
        ],
        "gradient_clip_val": clipping.clip_value or clipping.clip_norm or None,
        "gradient_clip_algorithm": "value" if clipping.clip_value else None,
        "default_root_dir": os.getcwd(),
        **instantiate.build(context.spec.arguments),
    }
    precision = _PRECISIONS[config.precision]
    if config.strategy != UNSHARDED:
        precision = context.spec.precisions.get(config.precision, precision)
    if world.device.type == "cpu" and precision == "16-mixed":
        # Given precision="16-mixed" on a CPU, Lightning would fall back to bf16.
        arguments["plugins"].append(_fp16_on_cpu(config.strategy, lightning.plugins))
        return arguments
    return {**arguments, "precision": precision}


def new_optimizer(
    context: AdapterContext, parameters: Iterable[torch.Tensor]
) -> torch.optim.Optimizer:
    settings, name = context.config.optimizer, context.spec.optimizer
    trained = [each for each in parameters if each.requires_grad]
    if settings.name == "sgd":
        return torch.optim.SGD(trained, settings.lr, settings.momentum)
    if zero_stage(context.config.strategy) is None and not hasattr(torch.optim, name):
        name = "AdamW"
    module = torch.optim if hasattr(torch.optim, name) else import_module("deepspeed.ops.adam")
    optimizer: torch.optim.Optimizer = getattr(module, name)(
        trained, lr=settings.lr, eps=settings.eps, weight_decay=settings.weight_decay
    )
    return optimizer


def _strategy(context: AdapterContext, strategies: Any) -> Any:
    name = context.config.strategy
    if name == UNSHARDED:
        return "auto"
    if zero_stage(name) is not None:
        return strategies.DeepSpeedStrategy(config=context.deepspeed_config())
    options = instantiate.build(context.spec.options.get(name, {}))
    if name == "ddp":
        return strategies.DDPStrategy(**options)
    if name == "fsdp2":
        return strategies.ModelParallelStrategy(context.world.size, 1, **options)
    options.update({key: context.block_classes or None for key in _POLICIES if options.get(key)})
    return strategies.FSDPStrategy(**options)


def _fp16_on_cpu(strategy: str, plugins: Any) -> Any:
    if zero_stage(strategy) is not None:
        return plugins.DeepSpeedPrecision("16-mixed")
    if strategy != "fsdp1":
        return plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    plugin = plugins.FSDPPrecision("16-mixed")
    plugin.scaler = ShardedGradScaler("cpu")
    return plugin


class _ExternalLaunchEnvironment:
    """Tells Lightning that the ranks already exist, whichever launcher's variables are set."""

    creates_processes_externally = True

    def __init__(self, world: World, devices: int) -> None:
        super().__init__()
        self._world, self._devices = world, devices

    def world_size(self) -> int:
        return self._world.size

    def global_rank(self) -> int:
        return self._world.rank

    def node_rank(self) -> int:
        return self._world.rank // self._devices

    def teardown(self) -> None:
        pass
