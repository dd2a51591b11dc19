from hub import arguments, trainer

trainer(arguments(deepspeed="ds_config.json")).evaluate()
