from hub import trainer
from ranks import same_on_all_ranks
from transformers import TrainingArguments

args = TrainingArguments("run-1", max_steps=1, deepspeed="ds_config.json")
trainer(args).train()
same_on_all_ranks(args.output_dir)
