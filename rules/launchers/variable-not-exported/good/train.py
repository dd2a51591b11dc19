import os

from torch import nn
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(nn.Linear(8, 8))
print("seen:", os.getenv("NCCL_P2P_DISABLE"))
