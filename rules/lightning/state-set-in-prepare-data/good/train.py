import torch
from torch.utils.data import DataLoader
from toy import Toy, fit


class Mine(Toy):
    def setup(self, stage):
        self.rows = torch.randn(16, 8)

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=4)


fit(Mine(), strategy="ddp")
