import torch
from ranks import Stack, train
from torch.distributed.fsdp import fully_shard

model = Stack()
fully_shard(model)
fully_shard(model.blocks[0])
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
