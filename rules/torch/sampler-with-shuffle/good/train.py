import torch
from ranks import Stack
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

model = DistributedDataParallel(Stack())
data = torch.ones(8, 8)
loader = DataLoader(data, sampler=DistributedSampler(data))
