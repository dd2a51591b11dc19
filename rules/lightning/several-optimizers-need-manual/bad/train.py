import torch
from toy import Toy, fit


class Mine(Toy):
    def configure_optimizers(self):
        return [torch.optim.SGD([self.net.weight]), torch.optim.SGD([self.net.bias])]


fit(Mine(), strategy="ddp")
