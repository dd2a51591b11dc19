"""The learning rate schedule.

It depends only on the step, so a checkpoint needs no scheduler state.
"""

import math

from zdoctor.model.train_config import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """Return the learning rate for `step`, which counts from 1.

    It warms up linearly to `optimizer.lr`, then decays to `optimizer.final_fraction` of that.
    """
    peak, warmup = config.optimizer.lr, config.optimizer.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup) / (config.steps - warmup)
    remaining = (
        1 - progress
        if config.optimizer.decay == "linear"
        else (1 + math.cos(math.pi * progress)) / 2
    )
    final = config.optimizer.final_fraction
    return peak * (final + (1 - final) * remaining)
