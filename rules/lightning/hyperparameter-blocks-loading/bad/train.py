from pathlib import Path

from toy import Toy, fit


class Mine(Toy):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()


trainer = fit(Mine(Path("data")), strategy="ddp")
trainer.save_checkpoint("last.ckpt")
Mine.load_from_checkpoint("last.ckpt")
