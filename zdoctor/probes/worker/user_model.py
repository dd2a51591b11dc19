"""Expose the model and batch of `probe --model` as the factories of a `TrainConfig`.

Stored checkpoints name `model`, `batches`, `collate` and `loss`, so those must keep their names.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves, tree_map_only

from zdoctor.instrument import randomness
from zdoctor.train.data.tensors import to_device
from zdoctor.train.models.factory import UserModel, call_factory, loss_of
from zdoctor.train.user_code import UserCode

_DROP_RATE_NAMES = ("drop_prob", "drop_rate", "drop_path_rate", "layerdrop")


# A rank builds its data before its model, so the factory's result waits here in between.
_pending: list[UserModel] = []
_losses: list[Callable[[nn.Module, Any], Any]] = []


def model(path: str, folders: list[str]) -> nn.Module:
    """Return the model of the factory at `path`, and remember its loss function."""
    user_model = _pending.pop() if _pending else _load(path, folders)
    _losses.append(user_model.loss or loss_of)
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
        network, batch, loss = call_factory(UserCode(folders), path, {})
    network.float().cpu()
    for module in network.modules():
        _disable_dropout_and_running_stats(module)
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return UserModel(network, to_device(batch, randomness.CPU), loss)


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
