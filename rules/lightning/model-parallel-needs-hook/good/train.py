from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from toy import Toy, fit


class Mine(Toy):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
fit(Mine(), strategy=strategy, enable_checkpointing=False)
