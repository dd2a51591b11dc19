from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

net = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
model = FullyShardedDataParallel(net, use_orig_params=True)
