"""Builders of small fine-tuning jobs with Transformers, PEFT and TRL."""

import textwrap

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.workspace import Workspace

IMPORTS = """\
import os, torch, lightning as L, transformers
from accelerate import Accelerator
from datasets import Dataset, DatasetDict, load_dataset
from peft import *
from transformers import (AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, Trainer,
    DataCollatorForLanguageModeling, GenerationConfig, TrainingArguments)
from trl import (DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, ModelConfig, SFTConfig, SFTTrainer,
    TrlParser, get_peft_config, get_quantization_config)
"""
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
LOAD = "model = AutoModelForCausalLM.from_pretrained('base')"


def job(*parts, launch="torchrun --nproc_per_node 2 train.py", config=LLAMA, **files):
    """Return a job whose script consists of `parts`, beside a model folder named `base`."""
    code = IMPORTS + "\n".join(map(textwrap.dedent, parts))
    named = {name.replace("_", "."): content for name, content in files.items()}
    return {"train.py": code, "run.sh": launch, "base/config.json": config, **named}


def setup_of(path="run.sh", **targets):
    """Return the last Setup of the job at `path`."""
    return [each for each in find_setups([path], Workspace(None, None, targets)) if each.at][-1]
