import torch
from torch import nn
from zero import train

net = nn.Linear(8, 8)
train("ds_config.json", net, torch.optim.AdamW(net.parameters(), lr=1e-4))
