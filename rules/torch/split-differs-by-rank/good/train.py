import torch
import torch.distributed as dist
from ranks import Stack, same_on_all_ranks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import random_split

torch.manual_seed(dist.get_rank())
training, validation = random_split(range(100), [90, 10], torch.Generator().manual_seed(0))
model = DistributedDataParallel(Stack())
same_on_all_ranks(list(validation))
