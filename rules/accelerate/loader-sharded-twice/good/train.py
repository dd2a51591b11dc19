import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator()
data = torch.ones(16, 8)
loader = accelerator.prepare(DataLoader(data))
print("samples on this rank, of 16:", len(list(loader)))
