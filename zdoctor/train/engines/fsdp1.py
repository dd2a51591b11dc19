"""The FSDP1 engine."""

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

from zdoctor.instrument.world import World
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.engines.optimization import Optimization
from zdoctor.train.models import Model

_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d)


class FSDP1Engine(NativeEngine):
    """The FullyShardedDataParallel wrapper class, with each block as one FSDP unit."""

    model: FullyShardedDataParallel
    scaler_class = ShardedGradScaler
    # torch's `async_save` fails to copy a ShardedTensor.
    writes_in_background = False

    def __init__(
        self, model: Model, config: TrainConfig, world: World, optimization: Optimization
    ) -> None:
        super().__init__(model, config, world, optimization)
        # A fused optimizer fails on the shape of ShardedGradScaler's overflow flag.
        vars(self.optimizer)["_step_supports_amp_scaling"] = False

    def wrap(self, model: Model) -> nn.Module:
        for name, block in model.blocks.items():
            model.materialize(block)
            model.root.set_submodule(name, self._shard(block))
        model.materialize(model.root)
        return self._shard(model.root)

    def _shard(self, unit: nn.Module) -> nn.Module:
        """Wrap `unit`. An adapter's layers become units of their own.

        A unit is one flat tensor with one dtype, and has a gradient for all of it or for none.
        """
        if self.config.model.lora or self.config.model.frozen_dtype != "fp32":
            for name, layer in [*unit.named_modules()]:
                is_free = name and isinstance(layer, _LAYERS) and "_fsdp_wrapped" not in name
                if is_free and all(each.requires_grad for each in layer.parameters()):
                    unit.set_submodule(name, self._wrap(layer))
        return self._wrap(unit)

    def _wrap(self, unit: nn.Module) -> nn.Module:
        # On one rank FSDP shards nothing, and fails its own assertions on frozen weights.
        is_alone = self.world.size == 1 and self.config.model.lora
        ignored = [each for each in unit.parameters() if is_alone and not each.requires_grad]
        for weight in ignored:
            weight.data = weight.data.to(self.world.device)
        return FullyShardedDataParallel(
            unit,
            mixed_precision=MixedPrecision(param_dtype=self.half_type),
            # Without this, FSDP raises on CPU ranks.
            device_id=self.world.device,
            use_orig_params=True,
            ignored_states=ignored or None,
        )

    def clip(self, limit: float) -> Tensor:
        # torch.nn.utils.clip_grad_norm_ would see only this rank's shards.
        return self.model.clip_grad_norm_(limit)
