import torch
from ranks import Stack
from torch.nn.parallel import DistributedDataParallel

model = DistributedDataParallel(Stack())
torch.save(model.module.state_dict(), "model.pt")
Stack().load_state_dict(torch.load("model.pt"))
