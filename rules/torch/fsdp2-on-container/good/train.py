from ranks import Stack
from torch.distributed.fsdp import fully_shard

model = Stack()
for block in model.blocks:
    fully_shard(block)
fully_shard(model)
