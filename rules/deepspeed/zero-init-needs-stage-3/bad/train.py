import deepspeed
import torch
from torch import nn
from zero import train

deepspeed.init_distributed()
with deepspeed.zero.Init(dtype=torch.float32):
    net = nn.Linear(8, 8)
train("ds_config.json", net)
