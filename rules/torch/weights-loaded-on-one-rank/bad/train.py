import torch
import torch.distributed as dist
from ranks import Stack, same_on_all_ranks, train
from torch.nn.parallel import DistributedDataParallel

net = Stack()
model = DistributedDataParallel(net)
if dist.get_rank() == 0:
    net.load_state_dict({name: 0 * value for name, value in Stack().state_dict().items()})
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
same_on_all_ranks(model.module.head.weight.tolist())
