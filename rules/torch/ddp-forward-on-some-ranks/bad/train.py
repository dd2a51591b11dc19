import torch
import torch.distributed as dist
from ranks import batch, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(nn.BatchNorm1d(8))
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
if dist.get_rank() == 0:
    print(model(batch()))
