"""`fully_shard`. Its parameters are DTensors, so torch's usual clipping sees the global norm."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.gpt import Block


class FSDP2Engine(NativeEngine):
    def wrap(self, model: nn.Module) -> nn.Module:
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        policy = MixedPrecisionPolicy(param_dtype=self.half_type)
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        # Children first: the root takes whatever is left.
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        return model
