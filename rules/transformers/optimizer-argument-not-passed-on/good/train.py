from hub import arguments, trainer
from zero import report

job = trainer(
    arguments(deepspeed="ds_config.json", learning_rate=1e-5, lr_scheduler_type="constant")
)
job.train()
report(job.deepspeed)
