"""The interface between the training loop and an engine."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import torch

from zdoctor.train.checkpoint.readers import SavedState

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Unsupported(Exception):
    """The hardware or engine cannot run this config. That is a limitation, not a failure."""


class Engine(Protocol):
    """Runs the forward pass, backward pass and optimizer of a model that it has distributed.

    An engine is constructed from a Model, a TrainConfig, a World and an Optimization. All ranks
    must call each method together.
    """

    # The last step's global gradient norm, before clipping. Set only with `optimizer.log_norm`.
    gradient_norm: float | torch.Tensor

    def learning_rate(self, step: int) -> float:
        """Return the learning rate for `step`, which counts from 1."""

    def accumulate(self, batch: Any, fraction: float, last: bool) -> torch.Tensor:
        """Run a micro-batch forward and backward, and return its mean loss.

        `fraction` is its share of the global batch's weight. `last` marks the last micro-batch of
        the step.
        """

    def step(self, lr: float) -> bool | torch.Tensor:
        """Clip the gradients and update the weights. Return False if an overflow skipped it."""

    def infer(self, batch: Any, predict: bool = False) -> Any:
        """Return the batch's mean loss, or its outputs if `predict` is set, without gradients."""

    def save(self, folder: Path, in_background: bool) -> Future[Any] | None:
        """Write the weights, the optimizer state and the loss scale.

        With `in_background`, the engine may return the future of a write that is still going on.
        """

    def load(self, folder: Path) -> None:
        """Load a checkpoint that is already in this engine's format and sharding."""

    def load_resharded(self, saved: SavedState) -> None:
        """Load the optimizer state and loss scale from any engine's checkpoint.

        The model was already built with the checkpoint's weights.
        """
