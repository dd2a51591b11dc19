import lightning as L
import torch
from torch import nn

fabric = L.Fabric(devices=2, strategy="fsdp")
fabric.launch()
with fabric.init_module(empty_init=True):
    model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer = fabric.setup(model, optimizer)
