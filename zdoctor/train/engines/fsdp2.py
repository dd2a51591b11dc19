"""The FSDP2 engine."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from zdoctor.train.engines.base import Unsupported
from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.models import Model


class FSDP2Engine(NativeEngine):
    """Applies `fully_shard` to each block and to the root.

    The parameters are DTensors, so torch's usual clipping already uses the global norm.
    """

    def wrap(self, model: Model) -> nn.Module:
        mesh = self._mesh()
        policy = MixedPrecisionPolicy(param_dtype=self.half_type)
        # Children first: the root shards the remaining parameters.
        for unit in (*model.blocks.values(), model.root):
            model.materialize(unit)
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        return model.root

    def _mesh(self) -> DeviceMesh:
        """Return a 1-D mesh, or a 2-D mesh for hybrid sharding if `shard_ranks` asks for it."""
        kind, size = self.world.device.type, self.world.size
        replicas, remainder = divmod(size, self.config.shard_ranks or size)
        if remainder:
            raise Unsupported(
                f"shard_ranks is {self.config.shard_ranks}, "
                f"but must divide the number of ranks, {size}"
            )
        if replicas == 1:
            return init_device_mesh(kind, (size,))
        shape = replicas, self.config.shard_ranks
        return init_device_mesh(kind, shape, mesh_dim_names=("replicate", "shard"))
