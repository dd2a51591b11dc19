from toy import Toy, fit

fit(
    Toy(),
    strategy="fsdp",
    gradient_clip_val=1.0,
    enable_checkpointing=False,
)
