import torch
from toy import Toy, fit


class Mine(Toy):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


fit(Mine(), strategy="ddp")
