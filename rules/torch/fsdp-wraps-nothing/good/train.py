from ranks import Block, Stack
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

model = FullyShardedDataParallel(Stack(), auto_wrap_policy=ModuleWrapPolicy({Block}))
print("units:", len(FullyShardedDataParallel.fsdp_modules(model)))
