import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader
from toy import Toy, fit


class Mine(Toy):
    def train_dataloader(self):
        return DataLoader(torch.randn(8, 4, 8), batch_size=None)


fit(Mine(), strategy=DeepSpeedStrategy())
