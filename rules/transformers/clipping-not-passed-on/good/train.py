from hub import arguments, trainer
from zero import report

job = trainer(arguments(deepspeed="ds_config.json", max_grad_norm=0.3))
job.train()
report(job.deepspeed)
