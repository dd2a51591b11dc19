import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler

accelerator = Accelerator()
data = torch.ones(16, 8)
loader = accelerator.prepare(DataLoader(data, sampler=DistributedSampler(data)))
print("samples on this rank, of 16:", len(list(loader)))
