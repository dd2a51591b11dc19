import time

import torch
import torch.distributed as dist
from ranks import Stack
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
if dist.get_rank() == 0:
    time.sleep(1)  # As a large model would take.
    torch.save(model.module.state_dict(), "model.pt")
weights = torch.load("model.pt")
