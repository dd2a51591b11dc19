"""Run several tasks in one set of ranks. Starting CUDA and NCCL takes longer than any task."""

import gc
import pkgutil
from typing import Any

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
        pkgutil.resolve_name(function)(config, code, world, **arguments)
