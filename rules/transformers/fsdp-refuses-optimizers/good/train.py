from hub import arguments, new_model, trainer

model = new_model()
trainer(arguments(fsdp=True), model)
