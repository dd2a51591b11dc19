from ranks import Stack
from torch.distributed.fsdp import fully_shard

model = Stack()
fully_shard(model.blocks)
fully_shard(model)
