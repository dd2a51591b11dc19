import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from toy import Toy, fit


class Batches:
    def __iter__(self):
        yield [dist.get_rank()]

    def __len__(self):
        return 1


class Mine(Toy):
    def train_dataloader(self):
        return DataLoader(torch.ones(2, 8), batch_sampler=Batches())


fit(Mine(), strategy="ddp")
