import lightning as L
from toy import Toy

L.Trainer(devices=4, strategy="deepspeed_stage_2").fit(Toy(), ckpt_path="last.ckpt")
