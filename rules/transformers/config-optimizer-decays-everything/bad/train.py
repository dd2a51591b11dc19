from hub import arguments, trainer

job = trainer(arguments(deepspeed="ds_config.json", weight_decay=0.1))
job.train()
print("decays:", [group["weight_decay"] for group in job.deepspeed.optimizer.param_groups])
