from hub import CHECKPOINT, arguments, new_model, trainer
from transformers import GPT2LMHeadModel

new_model().save_pretrained(CHECKPOINT)
args = arguments(deepspeed="ds_config.json")
model = GPT2LMHeadModel.from_pretrained(CHECKPOINT)
print("sharded as it loads:", model.transformer.wte.weight.numel() == 0)
trainer(args, model)
