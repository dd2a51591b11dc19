"""The DDP engine."""

import contextlib

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.models import Model


class DDPEngine(NativeEngine):
    """DistributedDataParallel: every rank holds the whole model."""

    model: DistributedDataParallel

    def wrap(self, model: Model) -> nn.Module:
        device = self.world.device
        device_ids = [device] if device.type == "cuda" else None
        return DistributedDataParallel(
            super().wrap(model),
            device_ids=device_ids,
            find_unused_parameters=self.config.find_unused_parameters,
        )

    def defer_sync(self) -> contextlib.AbstractContextManager[object]:
        return self.model.no_sync()
