"""A job with the settings of PEFT's published fine-tunes of Llama-2-70B. It is only estimated."""

from dataclasses import dataclass

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    HfArgumentParser,
    TrainingArguments,
)
from trl import SFTTrainer


@dataclass
class Arguments(TrainingArguments):
    quantize: bool = False


(arguments,) = HfArgumentParser(Arguments).parse_args_into_dataclasses()
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=torch.bfloat16
)
model = AutoModelForCausalLM.from_pretrained(
    "meta-llama/Llama-2-70b-hf",
    attn_implementation="flash_attention_2",
    quantization_config=quantization if arguments.quantize else None,
    torch_dtype=torch.bfloat16 if arguments.quantize else torch.float32,
)
SFTTrainer(
    model,
    arguments,
    train_dataset=load_dataset("json", data_files="chats.jsonl", split="train"),
    peft_config=LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear"),
    max_seq_length=2048,
    packing=True,
).train()
