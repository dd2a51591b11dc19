import torch.distributed as dist
from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
loss = model(batch()).detach().sum()
if dist.get_rank() == 0:
    dist.all_reduce(loss)
    print(loss)
