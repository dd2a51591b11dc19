import deepspeed
from deepspeed.moe.layer import MoE
from torch import nn

deepspeed.init_distributed()
net = nn.Sequential(nn.Linear(8, 8), MoE(8, nn.Linear(8, 8), num_experts=2))
deepspeed.initialize(model=net, model_parameters=net.parameters(), config="ds_config.json")
