import torch
from hub import arguments, trainer
from transformers import GPT2LMHeadModel

model = GPT2LMHeadModel.from_pretrained("gpt2", dtype=torch.float16)
trainer(arguments(fp16=True), model).train()
