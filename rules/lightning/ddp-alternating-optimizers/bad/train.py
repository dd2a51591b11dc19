import torch
from torch import nn
from toy import Toy, fit


class Mine(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(self.critic(self.net(batch)).sum())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters()) for part in (self.net, self.critic)]


fit(Mine(), strategy="ddp")
