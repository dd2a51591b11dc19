from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

model = DistributedDataParallel(nn.Linear(8, 8))
sampler = DistributedSampler(range(64))
