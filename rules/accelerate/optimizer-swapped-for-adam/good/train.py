import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader
from zero import report

accelerator = Accelerator()
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
loader = DataLoader(torch.ones(16, 8), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for inputs in loader:
    accelerator.backward(model(inputs).sum())
    optimizer.step()
report(model)
