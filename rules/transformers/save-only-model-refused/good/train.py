from hub import arguments, trainer
from zero import report

job = trainer(arguments(deepspeed="ds_config.json", load_best_model_at_end=True))
job.train()
report(job.deepspeed)
