from hub import arguments, trainer

options = {"activation_checkpointing": True}
trainer(arguments(fsdp=True, fsdp_config=options))
