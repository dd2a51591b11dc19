"""A tiny Llama with its tokenizer and data, shared by the examples for PEFT and TRL.

Importing it writes the model to ./tiny-llama, with the config of the folder beside this file.
"""

import os

import torch
import torch.distributed as dist
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<eos>", "<unk>", "a", "b", "c", "d", "e", "f"]
TEXTS = Dataset.from_dict({"text": ["a b c d"] * 8})
PROMPTS = Dataset.from_dict({"prompt": ["a b"] * 8})
ROWS = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 8
SHORT = {"output_dir": "out", "max_steps": 2, "bf16": False, "report_to": "none"}


def write_model(folder):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(os.path.join(os.path.dirname(__file__), "tiny-llama"))
    LlamaForCausalLM(config).save_pretrained(folder)


if not dist.is_initialized() or dist.get_rank() == 0:
    write_model("tiny-llama")
if dist.is_initialized():
    dist.barrier()
