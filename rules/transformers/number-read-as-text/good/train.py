from hub import trainer
from transformers import HfArgumentParser, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_yaml_file("recipe.yaml")
trainer(args).train()
