import torch
from ranks import Stack, same_on_all_ranks, train
from torch.nn.parallel import DistributedDataParallel

net = Stack()
net.head.requires_grad_(False)
model = DistributedDataParallel(net)
net.head.requires_grad_(True)
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
same_on_all_ranks(model.module.head.weight.tolist())
