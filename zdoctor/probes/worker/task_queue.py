"""Run several tasks in one set of ranks. Starting CUDA and NCCL takes longer than any task."""

import gc
import pkgutil
from importlib import import_module
from typing import Any

from zdoctor.instrument.cpu_patches import allow_deepspeed_fp16
from zdoctor.instrument.world import World
from zdoctor.launch.forkserver import switch_log
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.user_code import UserCode


def run(
    _: TrainConfig,
    code: UserCode,
    world: World,
    tasks: list[tuple[str, str, TrainConfig, dict[str, Any]]],
) -> None:
    """Call each task in order. A task is (label, "module:function", config, arguments)."""
    for number, (label, function, config, arguments) in enumerate(tasks):
        if number:
            gc.collect()
            # No rank starts a task until every rank has finished the previous one.
            world.barrier()
            switch_log(label)
        if world.device.type == "cpu" and config.precision == "fp16" and "zero" in config.strategy:
            # These ranks stand in for GPUs, which all have fp16.
            allow_deepspeed_fp16(import_module("deepspeed.accelerator").get_accelerator())
        pkgutil.resolve_name(function)(config, code, world, **arguments)
