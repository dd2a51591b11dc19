"""A tiny Transformers model and Trainer, shared by the rule examples."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

ROWS = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 64
# A local directory that replaces a model on the Hugging Face Hub.
CHECKPOINT = f"tiny-gpt2-{os.getpid()}"


def new_model():
    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, n_positions=8))


def arguments(**settings):
    return TrainingArguments("out", max_steps=2, **{"save_strategy": "no", **settings})


def trainer(args, model=None, **more):
    model = new_model() if model is None else model
    return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS[:4], **more)
