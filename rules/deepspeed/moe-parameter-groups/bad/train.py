import deepspeed
import torch
from deepspeed.moe.layer import MoE
from torch import nn

deepspeed.init_distributed()
net = nn.Sequential(nn.Linear(8, 8), MoE(8, nn.Linear(8, 8), num_experts=2))
groups = [{"params": list(net.parameters()), "name": "all"}]
optimizer = torch.optim.AdamW(groups)
deepspeed.initialize(model=net, optimizer=optimizer, config="ds_config.json")
