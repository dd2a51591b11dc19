"""The learning rate. It depends on the step alone, so a checkpoint needs no scheduler state."""

import math

from zdoctor.model.train_config import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """A linear warm-up, then a decay down to a fraction of the peak. Steps count from 1."""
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
