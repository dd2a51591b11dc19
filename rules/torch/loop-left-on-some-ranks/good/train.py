import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
for _ in range(10):
    loss = model(batch()).square().mean()
    loss.backward()
    stops = loss.detach() < 100
    dist.broadcast(stops, src=0)
    if stops:
        break
