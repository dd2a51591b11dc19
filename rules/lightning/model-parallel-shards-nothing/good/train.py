import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import same_on_all_ranks
from torch.distributed.fsdp import fully_shard
from toy import Toy, fit


class Mine(Toy):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
model = Mine()
fit(model, strategy=strategy, enable_checkpointing=False)
same_on_all_ranks(model.net(torch.ones(8)).tolist())
