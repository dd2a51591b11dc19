import deepspeed
import torch
from torch import nn

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
print(engine(torch.randn(4, 8)))
