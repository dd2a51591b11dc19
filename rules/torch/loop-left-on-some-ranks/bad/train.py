import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
for _ in range(10):
    loss = model(batch()).square().mean()
    loss.backward()
    if dist.get_rank() == 0 and loss < 100:
        break
