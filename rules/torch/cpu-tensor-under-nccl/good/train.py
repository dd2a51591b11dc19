import os

import torch
import torch.distributed as dist
from ranks import Stack
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = DistributedDataParallel(Stack().cuda())
count = torch.tensor(1, device="cuda")
dist.all_reduce(count)
