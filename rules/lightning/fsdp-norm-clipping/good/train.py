from toy import Toy, fit

fit(
    Toy(),
    strategy="fsdp",
    gradient_clip_val=1.0,
    gradient_clip_algorithm="value",
    enable_checkpointing=False,
)
