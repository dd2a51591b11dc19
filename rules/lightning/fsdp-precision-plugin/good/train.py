from toy import Toy, fit

fit(Toy(), strategy="fsdp", precision="32-true", enable_checkpointing=False)
