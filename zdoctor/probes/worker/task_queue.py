"""Several tasks in one set of ranks, since starting CUDA and NCCL takes longer than any of them."""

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
    """Each part is a label, a "module:function", its job and its arguments."""
    for number, (label, function, config, arguments) in enumerate(tasks):
        if number:
            gc.collect()
            # No rank begins a part unless all have ended the one before.
            world.barrier()
            switch_log(label)
        pkgutil.resolve_name(function)(config, code, world, **arguments)
