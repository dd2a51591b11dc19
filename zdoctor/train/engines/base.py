"""What the loop asks of an engine."""

from pathlib import Path
from typing import Protocol

import torch

from zdoctor.model.job import Job
from zdoctor.train.saved import SavedState

# Low enough that no step of a healthy run overflows, which keeps fp16 comparable with fp32.
INITIAL_SCALE_POWER = 12


class Unsupported(Exception):
    """This hardware or engine cannot run the job. That is no fault of either."""


class Engine(Protocol):
    """Built from a model, a job and a world. All ranks must call each method together."""

    def accumulate(self, batch: torch.Tensor, last: bool) -> torch.Tensor:
        """Add a micro-batch's gradients and return its loss. `last` ends the global batch."""

    def step(self, lr: float) -> bool:
        """Clip by the global norm and update. False if an overflow made it skip the update."""

    def save(self, folder: Path) -> None:
        """Write the weights, the optimizer's state and the loss scale."""

    def load(self, folder: Path) -> None:
        """Read what `save` wrote in this same layout."""

    def adopt(self, saved: SavedState) -> None:
        """Take over another layout's state. The model came with its weights already."""


def new_optimizer(model: torch.nn.Module, job: Job) -> torch.optim.Optimizer:
    # Torch's own, under DeepSpeed too: its Adams take a minute or more to compile.
    # The rate is set at each step.
    settings, parameters = job.optimizer, model.parameters()
    if settings.name == "sgd":
        return torch.optim.SGD(
            parameters, lr=0.0, momentum=settings.momentum, weight_decay=settings.weight_decay
        )
    return torch.optim.AdamW(parameters, lr=0.0, weight_decay=settings.weight_decay)
