"""Chat fine-tunes with LoRA, under every engine and against TRL's SFTTrainer."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from chats import CHATS, chat_job, save_model, sft_trainer
from support import ROOT, run
from training import curve, train_along, usage_error

import zdoctor
from zdoctor.model.train_config import STRATEGIES
from zdoctor.train import inference
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.resume import steps_completed
from zdoctor.train.checkpoint.run_dir import RunDir

EVERY_ENGINE = "fsdp2:2 zero3:2 fsdp1:2 zero1:2 ddp:2 zero0:2 zero2:1 fsdp2:1 ddp:1"


def planned(on_ranks, folder, model, path, lora=(), **sections):
    keys = {"lora": {"rank": 4, **dict(lora)}}
    return on_ranks.plan(folder, chat_job(model, path, model_keys=keys, **sections))[0]


def loss_of(model, folder):
    """Return a model's mean loss on the assistant's tokens of all chats."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(folder), []
    for each in CHATS:
        tokens = tokenizer.encode(tokenizer.apply_chat_template(each["messages"], tokenize=False))
        scores = model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)
        is_answer = False
        for place, token in enumerate(tokens):
            losses += [-scores[place - 1, token].item()] if is_answer else []
            is_answer = token == 2 or (is_answer and token != 0)
    return sum(losses) / len(losses)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_engine_continues_the_same_curve(
    precision, on_ranks, chat_model, chat_file, tmp_path
):
    job = planned(on_ranks, tmp_path / "a", chat_model, chat_file, precision=precision)
    assert job.model.frozen_dtype == precision
    straight = curve(on_ranks(tmp_path / "a", "ddp", 1, range(1, 10), job))
    changing = train_along(on_ranks, tmp_path / "b", EVERY_ENGINE, job, 1)
    assert changing == pytest.approx(straight, abs=1e-5 if precision == "fp32" else 2e-2)
    assert straight[-1] < straight[0] - 0.1


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.older
def test_a_checkpoint_holds_only_the_adapter(strategy, on_ranks, chat_model, chat_file, tmp_path):
    job = planned(
        on_ranks, tmp_path, chat_model, chat_file, {"dropout": 0.1}, checkpoint={"every": 2}
    )
    straight = curve(on_ranks(tmp_path, strategy, 2, range(1, 5), job))
    assert curve(on_ranks(tmp_path, strategy, 2, range(3, 5), job)) == straight[2:]
    checkpoint = RunDir(tmp_path).checkpoint(4)
    assert {"lora_" in name for name in open_state(checkpoint).names} == {True}
    with pytest.raises(KeyError):
        open_state(checkpoint).weight("network.model.embed_tokens.weight")


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        ("zero3", {}),
        ("fsdp1", {"targets": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("fsdp2", {"targets": ["v_proj", "lm_head"]}),
    ],
)
def test_the_adapter_and_the_merged_model_have_the_runs_loss(
    strategy, lora, on_ranks, chat_model, chat_file, tmp_path
):
    job = planned(on_ranks, tmp_path, chat_model, chat_file, lora, validation={"path": chat_file})
    [validated] = on_ranks(tmp_path, strategy, 2, range(1, 10), job).of_kind("validation")
    inference.export(tmp_path, tmp_path / "adapter", False, print)
    inference.export(tmp_path, tmp_path / "merged", False, print, merge=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    found = loss_of(adapted, tmp_path / "adapter"), loss_of(load(tmp_path / "merged"), chat_model)
    assert found == pytest.approx([validated["validation_loss"]] * 2, abs=1e-5)
    assert found[0] < loss_of(load(chat_model), chat_model) - 0.01


@pytest.mark.parametrize("kind", ["gemma2", "cohere", "granite"])
def test_a_model_that_scales_or_caps_its_logits_keeps_its_loss(kind, on_ranks, chat_file, tmp_path):
    options = {"final_logit_softcapping": 0.05, "logits_scaling": 0.1, "pad_token_id": None}
    folder = save_model(tmp_path / "model", kind, **options)
    job = planned(on_ranks, tmp_path, folder, chat_file, data={"global_batch": len(CHATS)})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    [loss] = curve(on_ranks(tmp_path, "ddp", 1, range(1, 2), job))
    assert loss == pytest.approx(loss_of(model, folder), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_every_engine_also_runs_on_one_rank(precision, on_ranks, chat_model, chat_file, tmp_path):
    job = planned(on_ranks, tmp_path / "a", chat_model, chat_file, precision=precision)
    straight = curve(on_ranks(tmp_path / "a", "ddp", 2, range(1, 9), job))
    route = " ".join(f"{strategy}:1" for strategy in (*STRATEGIES, "fsdp1"))
    changing = train_along(on_ranks, tmp_path / "b", route, job, 1)
    assert changing == pytest.approx(straight, abs=1e-5 if precision == "fp32" else 2e-2)


def test_a_mistyped_layer_is_named(on_ranks, chat_model, chat_file, tmp_path):
    job = planned(on_ranks, tmp_path, chat_model, chat_file, {"targets": ["q_proj", "vproj"]})
    assert "targets names vproj" in usage_error(on_ranks(tmp_path, "ddp", 1, range(1, 2), job))


def test_an_adapter_does_not_resume_on_another_model(on_ranks, chat_model, chat_file, tmp_path):
    job = planned(on_ranks, tmp_path / "run", chat_model, chat_file)
    curve(on_ranks(tmp_path / "run", "ddp", 1, range(1, 2), job))
    other = replace(job, model=replace(job.model, pretrained="another/model"))
    with pytest.raises(zdoctor.UsageError, match="cannot resume with another/model"):
        steps_completed(RunDir(tmp_path / "run"), other, 1, True, print)


@pytest.mark.slow
def test_smollm2_matches_trl_across_a_resume_and_learns_the_style(on_ranks, tmp_path):
    config, output = ROOT / "examples/chat/smollm2.yaml", tmp_path / "run"
    flags = ["--cpu", 2, "--output", output, "--set", "data.shuffle=false", "--resume"]
    for more in (["--strategy", "fsdp2", "--stop-at", 8], ["--strategy", "zero3"]):
        done = run("train", config, *flags, *more)
        assert done.returncode == 0, done.stdout + done.stderr
    for words in (
        "24 samples with 1,600 tokens",
        "0 samples are cut",
        "Memory: up to",
        "2,442,240",
    ):
        assert words in done.stderr
    lines = (output / "metrics.jsonl").read_text().splitlines()
    job = RunDir(output).checkpoint(12).config
    (trainer := sft_trainer(job, tmp_path / "trl")).train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(theirs, abs=1e-4)

    assert run("export", output, "--output", tmp_path / "adapter").returncode == 0
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    question = [{"role": "user", "content": "What is the capital of Peru?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=30, do_sample=False)[0])
    assert "assistant\nAhoy, sailor!" in answer
    assert answer.endswith("Fair winds!<|im_end|>")
