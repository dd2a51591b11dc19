"""A full fine-tune of an 8B model that does not fit. Only the model's config is here."""

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

arguments = SFTConfig(
    "out",
    deepspeed="ds_config.json",
    per_device_train_batch_size=64,
    max_length=32768,
    packing=True,
    save_total_limit=2,
)
data = load_dataset("json", data_files="chats.jsonl", split="train")
SFTTrainer("llama-8b", arguments, train_dataset=data).train()
