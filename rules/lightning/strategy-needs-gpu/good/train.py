import lightning as L
from toy import Toy

L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1).fit(Toy())
