"""The learning rate. It depends on the step alone, so a checkpoint needs no scheduler state."""

import math

from zdoctor.model.job import Job

_FINAL_FRACTION = 0.1


def learning_rate(job: Job, step: int) -> float:
    """A linear warm-up, then a decay down to a tenth of the peak. Steps count from 1."""
    peak, warmup = job.optimizer.lr, job.optimizer.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - warmup) / (job.steps - warmup)
    left = 1 - done if job.optimizer.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return peak * (_FINAL_FRACTION + (1 - _FINAL_FRACTION) * left)
