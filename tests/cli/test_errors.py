"""Bad usage gets one sentence and exit code 2. Only a bug shows a traceback."""

import json

import pytest
from support import ROOT, TINY_GPT, faulty, run, write

from zdoctor.cli.main import main

FIXED = ROOT / "examples" / "fixed"

FILES = {
    "notes.txt": "Nothing to see.",
    "compose.yaml": "services: {web: {image: nginx}}",
    "package.json": {"name": "model-zoo", "version": "1.0"},
    "empty.yaml": "",
    "weights.bin": bytes(range(256)),
    "util.py": "def add(a, b): return a + b",
    "ds.json": {"zero_optimization": {"stage": 2}},
    "typo.yaml": "zdoctor: 1\noptimizer:\n  warmup_stps: 3",
    "future.yaml": "zdoctor: 3",
    "torn.yaml": "zdoctor: 1\nmodel: {layers: 2",
    "nothing/README": "",
}


@pytest.mark.parametrize(
    ("command", "sentence"),
    [
        ("", "required: COMMAND"),
        ("check gone.yaml", "gone.yaml does not exist"),
        ("check ds.json gone.yaml", "gone.yaml does not exist"),
        ("check notes.txt", "notes.txt: it is not a training setup"),
        ("check compose.yaml", "not a training setup"),
        ("check package.json", "not a training setup"),
        ("check empty.yaml", "it is empty"),
        ("check weights.bin", "not a training setup"),
        ("check /dev/null", "not a regular file"),
        ("check util.py", "no trainer"),
        ("check nothing", "'nothing' holds no training setup"),
        ("check ds.json --gpus 0", "not a whole number above 0"),
        ("check ds.json --gpus 8 --nodes 3", "8 GPUs cannot be split evenly over 3 nodes"),
        ("check ds.json --target deepspeed", "must be PACKAGE==VERSION, such as deepspeed==0.20.3"),
        ("check ds.json --ignore batch-arithmatic", "did you mean batch-arithmetic?"),
        ("check ds.json --output gone/report.txt", "cannot write the report"),
        ("explain log/killed", "not a rule of zdoctor check"),
        ("check . --output ds.json", "would overwrite a file of the setup"),
        ("probe --gpus 8", "more GPUs than torch can see here, which is none"),
        ("probe --gpus 1 --cpu 2", "not allowed with"),
        ("probe --strategy zero4", "'zero4' is not a strategy"),
        ("probe --precision int8", "'int8' is not a precision"),
        ("probe --timeout 0", "more than 0 seconds"),
        ("probe notes.txt", "not a training setup"),
        ("train ds.json", "not a zdoctor trainer config"),
        ("train gone.yaml", "gone.yaml does not exist"),
        ("train typo.yaml", "typo.yaml:3: optimizer.warmup_stps is not a setting; did you mean"),
        ("train future.yaml", "zdoctor is 3, not 1 or 2"),
        ("train torn.yaml", "not valid YAML"),
        ("train GPT --set steps=0", "--set: steps is 0, not a whole number of at least 1"),
        ("train GPT --set steps", "must be KEY=VALUE, such as optimizer.lr=1e-3"),
        ("train GPT --set model.heads=5", "a divisor of model.width"),
        ("train GPT --set data.path=gone.txt", "gone.txt, and there is no such file"),
        ("train GPT --set data.path=notes.txt", "notes.txt has 15 bytes"),
        ("train GPT --set activation_checkpointing=2", "is 2, not true or false"),
        ("train GPT --set shard_ranks=2", "only fsdp2 has hybrid sharding"),
        ("train GPT --strategy zero1 --set optimizer.clip_value=1", "DeepSpeed clips only by norm"),
        ("train GPT --set offload.optimizer=true", "only zero1 to zero3"),
        ("train GPT --strategy zero2 --set offload.parameters=true", "only zero3"),
        ("export . --output a.safetensors", "has no complete checkpoint"),
        ("export gone --output a.safetensors", "gone is not a folder"),
        ("export . --output a.pt", "must end in .safetensors"),
        ("train GPT --cpu 3", "which 3 ranks cannot share equally"),
        ("train GPT --cpu 2 --output notes.txt", "cannot write to notes.txt"),
    ],
)
def test_bad_input_gets_one_sentence(command, sentence, tmp_path):
    write(tmp_path, FILES)
    words = command.replace("GPT", TINY_GPT).split()
    done = run(*words, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert sentence in line
    assert json.loads((tmp_path / "ds.json").read_text()) == FILES["ds.json"]


@pytest.mark.parametrize(
    ("fault", "command", "sentence"),
    [
        ("two-gpus", "probe --gpus 8", "which is only 2"),
        ("without-torch", "probe", "pip install torch"),
        ("without-deepspeed", "probe --cpu 2 --strategy ddp,zero2", "pip install deepspeed"),
        ("without-deepspeed", f"train {TINY_GPT} --strategy zero1", "pip install deepspeed"),
    ],
)
def test_what_the_machine_lacks_gets_one_sentence(fault, command, sentence, tmp_path):
    done = run(*command.split(), cwd=tmp_path, env=faulty(fault))
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert sentence in line


def test_only_a_bug_shows_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("zdoctor.api.checker.run_rules", lambda *_: 1 / 0)
    assert main(["check", str(FIXED)]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err
