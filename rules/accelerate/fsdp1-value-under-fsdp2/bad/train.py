from hub import arguments, trainer

trainer(arguments(fsdp="hybrid_shard"))
