import deepspeed
import torch
from torch import nn
from zero import loss_of

net = nn.Linear(8, 8)
optimizer = torch.optim.AdamW(net.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
engine, *_ = deepspeed.initialize(
    model=net, optimizer=optimizer, lr_scheduler=schedule, config="ds_config.json"
)
for _ in range(4):
    engine.backward(loss_of(engine))
    engine.step()
print("scheduler steps in 4 updates:", schedule.last_epoch)
