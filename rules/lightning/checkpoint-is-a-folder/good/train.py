import torch.distributed as dist
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from toy import Toy, fit

trainer = fit(Toy(), strategy="deepspeed_stage_2", enable_checkpointing=False)
trainer.save_checkpoint("last.ckpt")
dist.barrier()
if trainer.is_global_zero:
    convert_zero_checkpoint_to_fp32_state_dict("last.ckpt", "merged.ckpt")
    Toy.load_from_checkpoint("merged.ckpt", weights_only=False)
