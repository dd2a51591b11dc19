import torch
from ranks import Stack
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

model = DistributedDataParallel(Stack())
data = torch.arange(512.0).view(64, 8)
sampler, orders = DistributedSampler(data), []
for _epoch in range(2):
    for inputs in DataLoader(data, batch_size=32, sampler=sampler):
        model(inputs).sum().backward()
        orders.append(inputs.tolist())
print("same order:", orders[0] == orders[1])
