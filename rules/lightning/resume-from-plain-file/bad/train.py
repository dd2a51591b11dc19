import lightning as L
import torch
import torch.distributed as dist
from toy import Toy

model = Toy()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), "weights.pt")
dist.barrier()
trainer = L.Trainer(devices=2, strategy="deepspeed_stage_2", max_steps=1)
trainer.fit(model, ckpt_path="weights.pt")
