"""The commands `train`, `evaluate`, `predict` and `export` on one GPU."""

import json
from pathlib import Path

import chats
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import ROOT, TINY_GPT, run, write
from training import bare_loop

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.model.train_config import STRATEGIES
from zdoctor.train.gpt import GPT

STEPS = 12
LIMITS = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}


def succeeds(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses():
    steps = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return [step["loss"] for step in steps if "loss" in step]


@pytest.mark.parametrize(
    ("strategy", "precision", "settings"),
    [
        *((strategy, "bf16", "") for strategy in STRATEGIES),
        ("ddp", "fp16", "optimizer.fused=true"),
        ("fsdp2", "fp16", "optimizer.fused=true activation_checkpointing=true"),
        ("ddp", "bf16", "compile=true"),
        ("zero2", "fp16", "offload.optimizer=true"),
        ("zero3", "bf16", "offload.optimizer=true offload.parameters=true"),
    ],
)
def test_a_resumed_run_has_the_losses_of_a_plain_loop_and_exports(strategy, precision, settings):
    train = ["train", TINY_GPT, "--gpus", 1, "--strategy", strategy, "--output", "run"]
    train += [f"--set={each}" for each in (f"precision={precision}", *settings.split())]
    succeeds(*train, "--stop-at", STEPS // 2)
    succeeds(*train, "--stop-at", STEPS, "--resume")
    job = load_config(TINY_GPT)
    assert losses() == pytest.approx(bare_loop(job, STEPS), abs=LIMITS[precision])

    succeeds("export", "run", "--output", "model.safetensors")
    model = GPT(job.model)
    model.load_state_dict(load_file("model.safetensors"))
    text = (ROOT / "zdoctor/train/sample.txt").read_bytes()[: 8 * (job.model.context + 1)]
    assert model(torch.tensor([*text]).view(8, -1)) < losses()[0] - 0.5


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_a_pretrained_model_is_tuned_evaluated_and_exported(strategy, tmp_path):
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained("llama")
    texts = ROOT / "examples" / "fine-tune"
    job = {
        **{"zdoctor": 1, "strategy": strategy, "precision": "bf16", "steps": STEPS},
        "model": {"pretrained": "llama", "context": 256},
        "data": {"path": str(texts / "train.jsonl"), "global_batch": 8, "micro_batch": 4},
        "validation": {"path": str(texts / "validation.jsonl")},
    }
    write(tmp_path, {"job.yaml": job})
    succeeds("train", "job.yaml", "--gpus", 1, "--output", "run")
    evaluated = json.loads(succeeds("evaluate", "run", "--gpus", 1, "--format", "json"))
    assert evaluated["loss"] < losses()[0] - 0.5
    predicted = succeeds("predict", "run", "--gpus", 1, "--prompt", "Q:", "--max-new-tokens", 4)
    assert json.loads(predicted)["prompt"] == "Q:"
    succeeds("export", "run", "--output", "tuned")
    assert transformers.AutoModelForCausalLM.from_pretrained("tuned").config.hidden_size == 64


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2", "zero3"])
def test_packed_chats_train_an_adapter_that_is_saved_in_the_background(strategy, tmp_path):
    model = {"pretrained": str(chats.save_model(tmp_path / "model")), "lora": {}}
    path = chats.write_lines(tmp_path / "chats.jsonl", chats.CHATS)
    data = {"path": path, "packing": True, "global_batch": 4, "epochs": STEPS, "workers": 1}
    keys = {"zdoctor": 2, "precision": "bf16", "model": model, "data": data}
    write(tmp_path, {"a.yaml": {**keys, "optimizer": {"lr": 1e-2}, "checkpoint": {"every": 2}}})
    train = ["train", tmp_path / "a.yaml", "--gpus", 1, "--output", "run", "--resume"]
    succeeds(*train, "--strategy", strategy, "--stop-at", STEPS // 2)
    succeeds(*train, "--strategy", "fsdp2")
    assert len(losses()) == STEPS and losses()[-1] < losses()[0] - 0.1
    succeeds("export", "run", "--output", "merged", "--merge")
