import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()
model = nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(torch.ones(16, 8), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
schedule = torch.optim.lr_scheduler.LinearLR(
    optimizer, 1.0, 0.0, total_iters=len(loader) * accelerator.num_processes
)
schedule = accelerator.prepare(schedule)
for inputs in loader:
    accelerator.backward(model(inputs).sum())
    optimizer.step()
    schedule.step()
    break
print("lr:", round(schedule.get_last_lr()[0], 6))
