from ranks import Block, Stack
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

policy = ModuleWrapPolicy({Block})
model = FullyShardedDataParallel(Stack(), auto_wrap_policy=policy)
print("units:", len(FullyShardedDataParallel.fsdp_modules(model)))
