"""The learning rate. It depends on the step alone, so a checkpoint needs no scheduler state."""

import math

from zdoctor.model.train_config import TrainConfig


def learning_rate(job: TrainConfig, step: int) -> float:
    """A linear warm-up, then a decay down to a fraction of the peak. Steps count from 1."""
    peak, warmup = job.optimizer.lr, job.optimizer.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - warmup) / (job.steps - warmup)
    left = 1 - done if job.optimizer.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    final = job.optimizer.final_fraction
    return peak * (final + (1 - final) * left)
