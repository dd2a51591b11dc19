"""Calls the factory of `probe --model` or `estimate --model`, and finds its model's loss."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional

from zdoctor.model.errors import UsageError
from zdoctor.train.models.objective import default_loss
from zdoctor.train.user_code import UserCode


class UserModel(NamedTuple):
    """What a `--model` factory returned."""

    network: nn.Module
    batch: Any
    loss: Callable[[nn.Module, Any], Any] | None = None


def call_factory(code: UserCode, path: str, arguments: Mapping[str, Any]) -> UserModel:
    result = code.make("--model", path, arguments)
    if not (isinstance(result, tuple | list) and len(result) in (2, 3)) or not isinstance(
        result[0], nn.Module
    ):
        raise UsageError(
            f"--model is {path}, which returned a {type(result).__name__}; it must return "
            "(model, batch) or (model, batch, loss), where loss(model, batch) is the mean loss."
        )
    return UserModel(*result)


def loss_of(network: Any, batch: Any) -> Any:
    """Return the loss from `training_step`, from an (inputs, targets) pair, or from the model."""
    if hasattr(network, "training_step"):
        # A LightningModule that is not attached to a Trainer has nowhere to log.
        network.log = network.log_dict = lambda *_, **__: None
        takes_index = len(inspect.signature(network.training_step).parameters) > 1
        result = network.training_step(batch, *[0] * takes_index)
        return result["loss"] if isinstance(result, Mapping) else result
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if is_pair and len(inspect.signature(network.forward).parameters) == 1:
        outputs, targets = network(batch[0]).float(), batch[1]
        if targets.is_floating_point():
            return functional.mse_loss(outputs, targets.float().view_as(outputs))
        is_last = outputs.shape[:-1] == targets.shape
        return functional.cross_entropy(outputs.movedim(-1, 1) if is_last else outputs, targets)
    return default_loss(network, batch)
