"""Builds the model and the batch of the user's own factory, as `probe --model` takes it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from zdoctor.estimation.trace import ModelFacts, Run
from zdoctor.memory.job import FULL, Model
from zdoctor.model.errors import UsageError
from zdoctor.train.models.factory import UserModel, call_factory, loss_of
from zdoctor.train.user_code import UserCode


def make(model: Model) -> UserModel:
    return call_factory(UserCode([os.getcwd()]), model.name, dict(model.options))


def describe(model: Model) -> ModelFacts:
    network, batch, _ = make(model)
    widths = (each.shape[-1] for each in network.parameters() if each.dim() == 2)
    weights = (each.itemsize for each in network.parameters() if each.is_floating_point())
    return ModelFacts(
        type(network).__name__,
        max(weights, default=FULL),
        next(widths, 0),
        length_unit="",
        batch_size=_rows(batch),
    )


def _rows(batch: Any) -> int | None:
    """Return the number of samples, or None if the tensors do not agree on one."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    lengths = {len(each) for each in leaves if isinstance(each, Tensor) and each.dim()}
    return lengths.pop() if len(lengths) == 1 else None


def run_forward(made: UserModel, run: Run, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """Return the loss on the factory's batch, with its rows repeated or cut to `run.batch`."""
    rows = _rows(made.batch)

    def resized(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            tensor = tensor.to(dtype)
        return tensor[torch.arange(run.batch) % rows] if rows and tensor.dim() else tensor.clone()

    batch = dict(made.batch) if isinstance(made.batch, Mapping) else made.batch
    loss = (made.loss or loss_of)(made.network, tree_map_only(Tensor, resized, batch))
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise UsageError(
            f"the loss of {run.build.model.name} is not a scalar tensor; return (model, batch, "
            "loss) from it, where loss(model, batch) is the mean loss."
        )
    return loss, None
