"""Model configs for the tests of `estimate`, and a way to share its worker between them."""

import contextlib
from unittest import mock

from zdoctor.estimation import session
from zdoctor.estimation.tracer import Tracer

GIB = 1 << 30
# Llama 3.1 8B has 8,030,261,248 parameters.
LLAMA_8B = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16"},
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    "tie_word_embeddings": False,
}
# It is traced faster, and is large enough for the allowances not to decide a verdict.
LLAMA_1B = LLAMA_8B | {"num_hidden_layers": 4, "vocab_size": 32000}


@contextlib.contextmanager
def shared_worker():
    """Make all estimates use one worker, which knows a model by its path: use absolute ones."""
    with Tracer() as tracer, mock.patch.object(session, "Tracer") as new:
        new.side_effect = lambda: contextlib.nullcontext(tracer)
        yield


def phase(estimate, name):
    return next(each for each in estimate.phases if each.name == name)


def trainer_job(model, arguments="", launch="torchrun --nproc-per-node 8", loading=""):
    """Return the files of a job for the Transformers Trainer, with samples of 2048 tokens."""
    script = f"""\
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

arguments = TrainingArguments(
    "out",
    {arguments}
)
model = AutoModelForCausalLM.from_pretrained({str(model)!r}, {loading})
tokenizer = AutoTokenizer.from_pretrained({str(model)!r})
data = [tokenizer(line, max_length=2048, padding="max_length") for line in open("lines.txt")]
Trainer(model, arguments, train_dataset=data).train()
"""
    return {"train.py": script, "job.sh": f"{launch} train.py\n", "lines.txt": "text\n"}
