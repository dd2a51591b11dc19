import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import same_on_all_ranks
from torch.utils.data import DataLoader
from toy import Toy, fit


class Mine(Toy):
    def val_dataloader(self):
        return DataLoader(torch.arange(8.0))

    def validation_step(self, batch, batch_idx):
        self.log("score", batch.mean(), sync_dist=True)


trainer = fit(Mine(), strategy="ddp", callbacks=[ModelCheckpoint(monitor="score")])
same_on_all_ranks(trainer.callback_metrics["score"].item())
