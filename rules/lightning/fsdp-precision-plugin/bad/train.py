from lightning.pytorch.plugins import MixedPrecision
from toy import Toy, fit

fit(
    Toy(),
    strategy="fsdp",
    plugins=[MixedPrecision("bf16-mixed", "cpu")],
    enable_checkpointing=False,
)
