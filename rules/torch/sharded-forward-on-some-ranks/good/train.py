import torch
import torch.distributed as dist
from ranks import Block, Stack, batch, train
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

model = FullyShardedDataParallel(Stack(), auto_wrap_policy=ModuleWrapPolicy({Block}))
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
sample = model(batch())
if dist.get_rank() == 0:
    print(sample)
