from hub import arguments, trainer
from zero import report

job = trainer(arguments(deepspeed="ds_config.json"))
job.train()
report(job.deepspeed)
