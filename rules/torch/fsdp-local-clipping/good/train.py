from ranks import Block, Stack, batch, same_on_all_ranks
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

model = FullyShardedDataParallel(Stack(), auto_wrap_policy=ModuleWrapPolicy({Block}))
model(batch()).sum().backward()
norm = model.clip_grad_norm_(1.0)
same_on_all_ranks(norm.item())
