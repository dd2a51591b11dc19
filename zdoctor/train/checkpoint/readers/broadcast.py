"""Reads a checkpoint on rank 0 alone, so that n ranks do not each open the files of n others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from zdoctor.instrument.world import World


class _Announced(NamedTuple):
    """Stands for a tensor that follows in a broadcast of its own."""

    shape: torch.Size
    dtype: torch.dtype


class BroadcastState:
    """Has the interface of the reader that `open_files` returns. All ranks make the same calls."""

    def __init__(self, open_files: Callable[[], Any], world: World) -> None:
        self._world = world
        self._files: Any = open_files() if world.rank == 0 else None
        own = self._files and (self._files.names, self._files.loss_scale)
        self.names, self.loss_scale = self._share_object(own)

    def weight(self, name: str) -> torch.Tensor:
        return self._share(self._files and {name: self._files.weight(name)})[name]

    def optimizer_state(self, name: str) -> dict[str, torch.Tensor]:
        return self._share(self._files and self._files.optimizer_state(name))

    def _share(self, values: dict[str, Any] | None) -> dict[str, torch.Tensor]:
        announce = tree_map_only(torch.Tensor, lambda t: _Announced(t.shape, t.dtype), values)
        shared: dict[str, Any] = self._share_object(announce)
        for key, each in shared.items():
            if isinstance(each, _Announced):
                tensor = values[key] if values else torch.empty(each.shape, dtype=each.dtype)
                tensor = tensor.contiguous().to(self._world.device)
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
                shared[key] = tensor.cpu()
        return shared

    def _share_object(self, value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, 0, group=self._world.hosts)
        return values[0]
