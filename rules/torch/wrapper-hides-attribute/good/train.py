from ranks import Stack, batch
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
print(model.module.sample(batch()))
