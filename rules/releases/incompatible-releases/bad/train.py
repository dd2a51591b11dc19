from hub import arguments, trainer

trainer(arguments()).train()
