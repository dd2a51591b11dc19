from ranks import Stack
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

policy = ModuleWrapPolicy({nn.TransformerEncoderLayer})
model = FullyShardedDataParallel(Stack(), auto_wrap_policy=policy)
print("units:", len(FullyShardedDataParallel.fsdp_modules(model)))
