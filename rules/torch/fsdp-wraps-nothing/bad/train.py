from ranks import Stack
from torch.distributed.fsdp import FullyShardedDataParallel

model = FullyShardedDataParallel(Stack())
print("units:", len(FullyShardedDataParallel.fsdp_modules(model)))
