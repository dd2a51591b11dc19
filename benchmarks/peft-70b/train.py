"""A job with the settings of PEFT's published fine-tune of Llama-2-70B. It is only estimated."""

from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainingArguments
from trl import SFTTrainer

arguments = TrainingArguments(
    "out",
    bf16=True,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    gradient_checkpointing=True,
)
model = AutoModelForCausalLM.from_pretrained(
    "meta-llama/Llama-2-70b-hf", attn_implementation="flash_attention_2"
)
SFTTrainer(
    model,
    arguments,
    train_dataset=load_dataset("json", data_files="chats.jsonl", split="train"),
    peft_config=LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear"),
    max_seq_length=2048,
    packing=True,
).train()
