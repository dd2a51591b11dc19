import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
for _ in range(10):
    loss = model(batch()).sum() / dist.get_rank()
    if not loss.isfinite():
        continue
    loss.backward()
