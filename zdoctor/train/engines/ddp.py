"""DistributedDataParallel: every rank holds the whole model."""

import contextlib

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zdoctor.train.engines.native import NativeEngine


class DDPEngine(NativeEngine):
    model: DistributedDataParallel

    def wrap(self, model: nn.Module) -> nn.Module:
        device = self.world.device
        device_ids = [device] if device.type == "cuda" else None
        return DistributedDataParallel(model.to(device), device_ids=device_ids)

    def defer_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()
