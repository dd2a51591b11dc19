"""Sees what really happens to the weights, under any trainer and engine."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit

_NAMED = 3


class WeightMonitor:
    """Made once the model is wrapped, and before its first step."""

    def __init__(self, network: nn.Module, world: World) -> None:
        self._network, self._world = network, world
        self._before = self._sums()
        self._rate: float | None = None
        self._peak: float | None = None
        self._hook = register_optimizer_step_post_hook(self._note)

    def take_rate(self) -> float | None:
        """The rate of the update since the last call, if there was one."""
        rate, self._rate = self._rate, None
        return rate

    def report(self) -> None:
        """All ranks must call this, straight after a step."""
        self._hook.remove()
        after = self._sums()
        same = {name for name, sums in self._before.items() if after.get(name) == sums}
        same = same.intersection(*self._world.collect(same))
        names = [name.replace("_fsdp_wrapped_module.", "") for name in after if name in same]
        if self._world.rank == 0:
            counts = {"unchanged": len(names), "parameters": len(after)}
            emit("updates", peak_rate=self._peak, examples=names[:_NAMED], **counts)

    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._rate = float(optimizer.param_groups[0]["lr"])
        self._peak = max(self._rate, self._peak or 0.0)

    def _sums(self) -> dict[str, tuple[float, float]]:
        sums = {}
        for name, parameter in self._network.named_parameters():
            if parameter.requires_grad:
                shard = getattr(parameter, "ds_tensor", parameter).detach()
                shard = shard.to_local() if isinstance(shard, DTensor) else shard
                sums[name] = shard.sum(dtype=torch.float64).item(), shard.float().norm().item()
        return sums
