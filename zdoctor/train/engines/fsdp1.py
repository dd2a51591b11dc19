"""The FSDP1 engine."""

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from zdoctor.instrument.world import World
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.models import Model


class FSDP1Engine(NativeEngine):
    """The FullyShardedDataParallel wrapper class, with each block as one FSDP unit."""

    model: FullyShardedDataParallel
    scaler_class = ShardedGradScaler

    def __init__(self, model: Model, config: TrainConfig, world: World) -> None:
        super().__init__(model, config, world)
        # A fused optimizer fails on the shape of ShardedGradScaler's overflow flag.
        vars(self.optimizer)["_step_supports_amp_scaling"] = False

    def wrap(self, model: Model) -> nn.Module:
        for name, block in model.blocks.items():
            model.materialize(block)
            model.root.set_submodule(name, self._shard(block))
        model.materialize(model.root)
        return self._shard(model.root)

    def _shard(self, unit: nn.Module) -> nn.Module:
        return FullyShardedDataParallel(
            unit,
            mixed_precision=MixedPrecision(param_dtype=self.half_type),
            # Without this, FSDP raises on CPU ranks.
            device_id=self.world.device,
            use_orig_params=True,
        )

    def clip(self, limit: float) -> Tensor:
        # torch.nn.utils.clip_grad_norm_ would see only this rank's shards.
        return self.model.clip_grad_norm_(limit)
