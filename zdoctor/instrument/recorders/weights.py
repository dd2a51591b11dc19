"""Observes which parameters the optimizer changes, and the learning rate that it uses."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from zdoctor.instrument.world import World
from zdoctor.launch.events import emit

_MAX_EXAMPLES = 3


class WeightMonitor:
    """Compares each rank's parameter shards before and after training.

    Create it after the model is wrapped and before the first step.
    """

    def __init__(self, network: nn.Module, world: World) -> None:
        self._network, self._world = network, world
        self._before = self._checksums()
        self._lr: float | None = None
        self._peak_lr: float | None = None
        self._hook = register_optimizer_step_post_hook(self._record_lr)

    def take_lr(self) -> float | None:
        """Return the last step's learning rate, or None if no step ran since the last call."""
        lr, self._lr = self._lr, None
        return lr

    def report(self) -> None:
        """Emit an "updates" event that counts the parameters that changed on no rank.

        All ranks must call this, right after an optimizer step.
        """
        self._hook.remove()
        after = self._checksums()
        same = {name for name, sums in self._before.items() if after.get(name) == sums}
        same = same.intersection(*self._world.collect(same))
        names = [name.replace("_fsdp_wrapped_module.", "") for name in after if name in same]
        if self._world.rank == 0:
            counts = {"unchanged": len(names), "parameters": len(after)}
            emit("updates", peak_lr=self._peak_lr, examples=names[:_MAX_EXAMPLES], **counts)

    def _record_lr(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._lr = float(optimizer.param_groups[0]["lr"])
        self._peak_lr = max(self._lr, self._peak_lr or 0.0)

    def _checksums(self) -> dict[str, tuple[float, float]]:
        sums = {}
        for name, parameter in self._network.named_parameters():
            if parameter.requires_grad:
                shard = getattr(parameter, "ds_tensor", parameter).detach()
                shard = shard.to_local() if isinstance(shard, DTensor) else shard
                sums[name] = shard.sum(dtype=torch.float64).item(), shard.float().norm().item()
        return sums
