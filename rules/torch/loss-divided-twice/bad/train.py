import deepspeed
import torch
from torch import nn

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
accumulation_steps = 2
loss = engine(torch.ones(1, 8)).sum()
engine.backward(loss / accumulation_steps)
print("gradient:", net.bias.grad[0].item())
