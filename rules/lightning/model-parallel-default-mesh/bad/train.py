from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import same_on_all_ranks
from torch.distributed.fsdp import fully_shard
from toy import Toy, fit


class Mine(Toy):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_batch_start(self, batch, batch_idx):
        same_on_all_ranks(batch.tolist())


fit(Mine(), strategy=ModelParallelStrategy(), enable_checkpointing=False)
