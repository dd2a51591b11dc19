import torch
from ranks import Stack, same_on_all_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

model = DistributedDataParallel(Stack())
data = torch.arange(64.0).view(8, 8)
for inputs in DataLoader(data, batch_size=4):
    model(inputs).sum().backward()
same_on_all_ranks(inputs.tolist())
