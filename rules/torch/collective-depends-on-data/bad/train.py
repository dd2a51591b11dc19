import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
loss = model(batch()).detach().sum() / dist.get_rank()
if not loss.isfinite():
    dist.barrier()
