"""Expose the model and batch of `probe --model` as the factories of a `TrainConfig`.

Stored checkpoints name `model`, `batches`, `collate` and `loss`, so those must keep their names.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves, tree_map_only

from zdoctor.instrument import randomness
from zdoctor.model.errors import UsageError
from zdoctor.train.data.tensors import to_device
from zdoctor.train.models.objective import default_loss
from zdoctor.train.user_code import UserCode

_DROP_RATE_NAMES = ("drop_prob", "drop_rate", "drop_path_rate", "layerdrop")


class UserModel(NamedTuple):
    """What a `--model` factory returned."""

    network: nn.Module
    batch: Any
    loss: Callable[[nn.Module, Any], Any] | None


# A rank builds its data before its model, so the factory's result waits here in between.
_pending: list[UserModel] = []
_losses: list[Callable[[nn.Module, Any], Any]] = []


def model(path: str, folders: list[str]) -> nn.Module:
    """Return the model of the factory at `path`, and remember its loss function."""
    user_model = _pending.pop() if _pending else _load(path, folders)
    _losses.append(user_model.loss or _default_loss)
    return user_model.network


def batches(path: str, folders: list[str], count: int) -> list[Any]:
    """Return `count` micro-batches that have the shape of the factory's batch.

    Their rows are sampled from that batch, so that the ranks get different data. A batch that
    cannot be sampled by row is repeated unchanged.
    """
    _pending[:] = _pending or [_load(path, folders)]
    batch = _pending[0].batch
    lengths = {len(each) for each in tree_leaves(batch) if isinstance(each, Tensor) and each.dim()}
    if len(lengths) != 1 or any(map(_is_list_of_rows, tree_leaves(batch, _is_list_of_rows))):
        return [batch] * count
    rows, generator = lengths.pop(), torch.Generator().manual_seed(0)

    def select_rows(chosen: Tensor) -> Any:
        return tree_map_only(Tensor, lambda each: each[chosen] if each.dim() else each, batch)

    return [select_rows(each) for each in torch.randint(rows, (count, rows), generator=generator)]


def collate(records: list[Any]) -> Any:
    """Return the only record, which is already a whole micro-batch."""
    return records[0]


def loss(network: nn.Module, batch: Any) -> Any:
    """Compute the loss with the function of the model that was built last."""
    return _losses[-1](network, batch)


def _is_list_of_rows(value: Any) -> bool:
    """Return whether `value` is a list with an item per row, such as a batch's texts.

    Sampling the rows of the tensors would misalign them with such a list.
    """
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | int | Mapping)


def _load(path: str, folders: list[str]) -> UserModel:
    """Call the factory with a fixed seed, and prepare its model and batch for a probe."""
    with randomness.preserved():
        randomness.seed(0)
        result = UserCode(folders).make("--model", path, {})
    if not (isinstance(result, tuple | list) and len(result) in (2, 3)) or not isinstance(
        result[0], nn.Module
    ):
        raise UsageError(
            f"--model is {path}, which returned a {type(result).__name__}; it must return "
            "(model, batch) or (model, batch, loss), where loss(model, batch) is the mean loss."
        )
    network, batch = result[0].float().cpu(), result[1]
    for module in network.modules():
        _disable_dropout_and_running_stats(module)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return UserModel(
        network, to_device(batch, randomness.CPU), result[2] if len(result) == 3 else None
    )


def _disable_dropout_and_running_stats(module: nn.Module) -> None:
    """Turn off dropout and the running statistics of normalization layers.

    Dropout would make a run diverge from its reference, and running statistics would differ between
    ranks.
    """
    if isinstance(module, _DropoutNd):
        module.p = 0.0
    if isinstance(module, _NormBase):
        module.track_running_stats = False
        module.running_mean = module.running_var = module.num_batches_tracked = None
    for name, value in list(vars(module).items()):
        if isinstance(value, float) and ("dropout" in name or name in _DROP_RATE_NAMES):
            setattr(module, name, 0.0)


def _default_loss(network: Any, batch: Any) -> Any:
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
