import torch
from ranks import Stack, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(Stack):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 8)


model = DistributedDataParallel(Net())
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
