import deepspeed
import torch
from torch import nn
from torch.utils.data import DataLoader

net = nn.Linear(8, 8)
engine, *_ = deepspeed.initialize(
    model=net, model_parameters=net.parameters(), config="ds_config.json"
)
for inputs in DataLoader(torch.randn(32, 8), batch_size=16):
    engine.backward(engine(inputs).sum())
    engine.step()
print("samples in a step:", 2 * len(inputs), "of", engine.train_batch_size())
