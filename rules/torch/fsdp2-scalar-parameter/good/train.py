import torch
from ranks import Stack
from torch import nn
from torch.distributed.fsdp import fully_shard

model = Stack()
model.temperature = nn.Parameter(torch.tensor([1.0]))
for block in model.blocks:
    fully_shard(block)
fully_shard(model)
