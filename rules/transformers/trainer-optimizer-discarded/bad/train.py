import torch
from hub import arguments, new_model, trainer
from zero import report

model = new_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.123)
job = trainer(
    arguments(deepspeed="ds_config.json", lr_scheduler_type="constant"),
    model,
    optimizers=(optimizer, None),
)
job.train()
report(job.deepspeed)
