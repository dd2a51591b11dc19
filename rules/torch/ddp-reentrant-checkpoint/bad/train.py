import torch
from ranks import Stack, train
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Net(Stack):
    def forward(self, x):
        return checkpoint(self.head, self.blocks[0](x), use_reentrant=True)


model = DistributedDataParallel(Net(), find_unused_parameters=True)
train(model, torch.optim.SGD(model.parameters(), lr=0.01))
