import torch
from zero import train

engine = train("ds_config.json")
engine.save_16bit_model(".", "model.pt")
print("saved weights:", torch.load("model.pt")["weight"].numel())
