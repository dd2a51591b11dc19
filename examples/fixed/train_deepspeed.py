import lightning as L
from lightning.pytorch.strategies import DeepSpeedStrategy
from model import Autoencoder
from torch import nn

trainer = L.Trainer(
    devices=8,
    strategy=DeepSpeedStrategy(config="ds_config.json"),
    precision="bf16-mixed",
    max_epochs=2,
)
trainer.fit(Autoencoder(nn.Linear(32, 16)))
