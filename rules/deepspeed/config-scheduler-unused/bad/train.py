import torch
from torch import nn
from zero import train

net = nn.Linear(8, 8)
optimizer = torch.optim.AdamW(net.parameters())
train("ds_config.json", net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 10))
