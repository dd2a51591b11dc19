import torch
from torch import nn
from zero import train

torch.manual_seed(0)
net = nn.Linear(8, 8)
before = net.weight.half()
train("ds_config.json", net)
print("learns:", bool((net.weight - before).abs().max() > 1e-3))
