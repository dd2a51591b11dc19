import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
for _ in range(10):
    loss = model(batch()).sum() / dist.get_rank()
    skips = (~loss.isfinite()).float()
    dist.all_reduce(skips)
    if skips:
        continue
    loss.backward()
