from accelerate.state import AcceleratorState
from hub import arguments, trainer

args = arguments(deepspeed="ds_config.json", save_strategy="steps", save_only_model=True)
trainer(args).train()
# As in a new process.
AcceleratorState._reset_state()
trainer(args).train(resume_from_checkpoint=True)
