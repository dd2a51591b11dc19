from toy import Toy, fit

trainer = fit(Toy(), strategy="deepspeed_stage_2", enable_checkpointing=False)
trainer.save_checkpoint("last.ckpt")
if trainer.is_global_zero:
    Toy.load_from_checkpoint("last.ckpt")
