import torch
from ranks import Stack, train
from torch.distributed.fsdp import fully_shard

model = Stack()
for block in model.blocks:
    fully_shard(block)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
train(model, optimizer)
