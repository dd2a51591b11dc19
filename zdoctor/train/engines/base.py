"""What the loop asks of an engine."""

from pathlib import Path
from typing import Any, Protocol

import torch

from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.readers import SavedState
from zdoctor.train.models import Model

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Unsupported(Exception):
    """This hardware or engine cannot run the job. That is no fault of either."""


class Engine(Protocol):
    """Built from a model, a job and a world. All ranks must call each method together."""

    # The last step's global norm, before clipping. It is kept only with `optimizer.log_norm`.
    gradient_norm: float | torch.Tensor

    def learning_rate(self, step: int) -> float: ...

    def accumulate(self, batch: Any, fraction: float, last: bool) -> torch.Tensor:
        """Add a micro-batch's gradients and return its mean loss.

        It is `fraction` of the global batch by weight, and `last` ends that batch.
        """

    def step(self, lr: float) -> bool | torch.Tensor:
        """Clip by the global norm and update. False if an overflow made it skip the update."""

    def infer(self, batch: Any, predict: bool = False) -> Any:
        """The batch's mean loss, or its outputs, with no gradients."""

    def save(self, folder: Path) -> None:
        """Write the weights, the optimizer's state and the loss scale."""

    def load(self, folder: Path) -> None:
        """Read what `save` wrote in this same layout."""

    def load_resharded(self, saved: SavedState) -> None:
        """Take over another layout's state. The model came with its weights already."""


def new_optimizer(model: Model, config: TrainConfig) -> torch.optim.Optimizer:
    """Torch's own, under DeepSpeed too: its Adams take a minute or more to compile.

    It is made after wrapping, since FSDP replaces the parameters.
    """
    settings = config.optimizer
    named = {n.replace("_fsdp_wrapped_module.", ""): p for n, p in model.root.named_parameters()}
    groups = [
        {
            "params": [named[name] for name in names],
            "weight_decay": settings.weight_decay if kind == "decayed" else 0.0,
        }
        for kind, names in model.layout.groups.items()
    ]
    fused = settings.fused or None
    if settings.name == "sgd":
        return torch.optim.SGD(groups, settings.lr, settings.momentum, fused=fused)
    betas = settings.beta1, settings.beta2
    return torch.optim.AdamW(groups, settings.lr, betas, settings.eps, fused=fused)
