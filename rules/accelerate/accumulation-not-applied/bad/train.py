import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(torch.ones(16, 8), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for inputs in loader:
    accelerator.backward(model(inputs).sum())
    optimizer.step()
print("updates in 2 batches:", int(optimizer.state_dict()["state"][0]["step"]))
