"""A tiny Llama with its tokenizer and data, shared by the examples for PEFT and TRL.

Importing it writes the model to ./tiny-llama, from the files in the folder beside this file.
"""

import os

import torch
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SOURCE = os.path.join(os.path.dirname(__file__), "tiny-llama")
TEXTS = Dataset.from_dict({"text": ["a b c d"] * 8})
PROMPTS = Dataset.from_dict({"prompt": ["a b"] * 8})
ROWS = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
SHORT = {"output_dir": "out", "max_steps": 2, "bf16": False, "report_to": "none"}


def write_model(folder):
    PreTrainedTokenizerFast(
        tokenizer_file=os.path.join(SOURCE, "tokenizer.json"),
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    torch.manual_seed(0)
    LlamaForCausalLM(AutoConfig.from_pretrained(SOURCE)).save_pretrained(folder)


if not dist.is_initialized() or dist.get_rank() == 0:
    write_model("tiny-llama")
if dist.is_initialized():
    dist.barrier()
