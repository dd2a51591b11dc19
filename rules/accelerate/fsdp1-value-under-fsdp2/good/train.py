from hub import arguments, trainer

trainer(arguments(fsdp="full_shard"))
