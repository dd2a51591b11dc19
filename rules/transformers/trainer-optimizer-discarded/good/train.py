from hub import arguments, trainer
from zero import report

job = trainer(
    arguments(deepspeed="ds_config.json", learning_rate=0.123, lr_scheduler_type="constant")
)
job.train()
report(job.deepspeed)
