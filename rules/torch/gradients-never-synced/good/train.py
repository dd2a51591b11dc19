from ranks import Stack, batch, same_on_all_ranks
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
with model.no_sync():
    model(batch()).sum().backward()
model(batch()).sum().backward()
same_on_all_ranks(model.module.head.weight.grad.tolist())
