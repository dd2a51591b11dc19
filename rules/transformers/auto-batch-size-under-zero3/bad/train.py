from hub import arguments, trainer
from zero import report

job = trainer(arguments(deepspeed="ds_config.json", auto_find_batch_size=True))
job.train()
report(job.deepspeed)
