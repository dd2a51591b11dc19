import deepspeed
import torch
from torch import nn

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
loss = engine(torch.ones(1, 8)).sum()
engine.backward(loss)
print("gradient:", net.bias.grad[0].item())
