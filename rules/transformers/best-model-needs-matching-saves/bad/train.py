from hub import arguments, trainer
from zero import report

job = trainer(
    arguments(deepspeed="ds_config.json", load_best_model_at_end=True, save_strategy="steps")
)
job.train()
report(job.deepspeed)
