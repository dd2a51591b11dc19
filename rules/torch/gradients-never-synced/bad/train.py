from ranks import Stack, batch, same_on_all_ranks
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
for _ in range(2):
    with model.no_sync():
        model(batch()).sum().backward()
same_on_all_ranks(model.module.head.weight.grad.tolist())
