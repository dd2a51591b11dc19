import torch
from zero import train

engine = train("ds_config.json")
torch.save(engine.module.state_dict(), "model.pt")
print("saved weights:", torch.load("model.pt")["weight"].numel())
