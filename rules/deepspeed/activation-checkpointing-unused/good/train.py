import deepspeed
from torch import nn
from zero import train


class Counted(nn.Linear):
    passes = 0

    def forward(self, x):
        Counted.passes += 1
        return super().forward(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), Counted(8, 8)

    def forward(self, x):
        return deepspeed.checkpointing.checkpoint(self.second, self.first(x))


train("ds_config.json", Net())
print("forward passes in 4 steps:", Counted.passes)
