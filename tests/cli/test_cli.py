"""The command line's contract: exit codes, streams, reports and bad input."""

import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
from support import ROOT, TINY_GPT, faulty, run, script, write

from zdoctor.cli.main import main
from zdoctor.rules.registry import RULES

BROKEN, MENDED = ROOT / "examples" / "broken", ROOT / "examples" / "fixed"
FILES = {
    "notes.txt": "Nothing to see.",
    "compose.yaml": "services: {web: {image: nginx}}",
    "package.json": {"name": "model-zoo", "version": "1.0"},
    "empty.yaml": "",
    "weights.bin": bytes(range(256)),
    "util.py": "def add(a, b): return a + b",
    "ds.json": {"zero_optimization": {"stage": 2}},
    "typo.yaml": "zdoctor: 1\noptimizer:\n  warmup_stps: 3",
    "future.yaml": "zdoctor: 2",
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
        ("check ds.json --gpus 8 --nodes 3", "cannot share 8 equally"),
        ("check ds.json --target deepspeed", "is not like deepspeed==0.20.3"),
        ("check ds.json --ignore batch-arithmatic", "did you mean batch-arithmetic?"),
        ("check ds.json --output gone/report.txt", "cannot write the report"),
        ("explain log/killed", "no rule of check"),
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
        ("train future.yaml", "zdoctor is 2, not 1"),
        ("train torn.yaml", "not valid YAML"),
        ("train GPT --set steps=0", "--set: steps is 0, not a whole number of at least 1"),
        ("train GPT --set steps", "is not like optimizer.lr=1e-3"),
        ("train GPT --set model.heads=5", "a divisor of model.width"),
        ("train GPT --set data.path=gone.txt", "gone.txt, and there is no such file"),
        ("train GPT --set data.path=notes.txt", "notes.txt has 15 bytes"),
        ("train GPT --set activation_checkpointing=2", "is 2, not true or false"),
        ("train GPT --set shard_ranks=2", "only fsdp2 has hybrid sharding"),
        ("train GPT --strategy zero1 --set optimizer.clip_value=1", "DeepSpeed clips only by norm"),
        ("train GPT --set offload.optimizer=true", "only zero1 to zero3"),
        ("train GPT --strategy zero2 --set offload.parameters=true", "only zero3"),
        ("export . --output a.safetensors", "has no whole checkpoint"),
        ("export gone --output a.safetensors", "gone is not a folder"),
        ("export . --output a.pt", "must end in .safetensors"),
        ("train GPT --cpu 3", "which 3 ranks cannot share equally"),
        ("train GPT --cpu 2 --resume", "nothing to resume"),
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


def test_the_json_report_of_the_broken_example():
    done = run("check", ".", "--format", "json", cwd=BROKEN)
    report = json.loads(done.stdout)
    jsonschema.validate(report, json.loads((ROOT / "reports" / "check.schema.json").read_text()))
    assert (done.returncode, done.stderr) == (1, "")
    assert [(f["rule"], f["path"], f["line"], f["column"]) for f in report["findings"]] == [
        ("config-scheduler-overrides-lr", "ds_config.json", 5, 16),
        ("fsdp-norm-clipping", "fsdp.yaml", 5, 3),
        ("hparams-hold-module", "model.py", 10, 9),
        ("deepspeed-16-mixed-casts-model", "train_deepspeed.py", 9, 5),
    ]
    assert "Lightning adds its own" in report["findings"][2]["message"]
    assert {"path": "fsdp.yaml", "kind": "lightning-cli"} in report["files"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([MENDED, "--fail-on", "warning"], 0),
        ([TINY_GPT, "--gpus", 4], 0),
        ([TINY_GPT, "--gpus", 3], 1),
        ([BROKEN, "--fail-on", "never"], 0),
        ([BROKEN, "--select", "batch-arithmetic"], 0),
        ([BROKEN, "--select", "batch-arithmetic,fsdp-norm-clipping"], 1),
        ([BROKEN / "fsdp.yaml", "--ignore", "fsdp-norm-clipping"], 0),
    ],
)
def test_exit_codes(arguments, code):
    assert run("check", *arguments).returncode == code


def test_a_warning_fails_only_on_request_and_the_report_can_go_to_a_file(tmp_path):
    write(tmp_path, {"ds.json": {"zero_optimization": {"stage": 2}, "colour": "red"}})
    assert run("check", "ds.json", cwd=tmp_path).returncode == 0
    done = run("check", "ds.json", "--fail-on", "warning", "--output", "out.txt", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "warning[unknown-key]" in (tmp_path / "out.txt").read_text()


def test_users_text_cannot_drive_the_terminal(tmp_path):
    write(tmp_path, {"a\x1b[2J\n.json": '{"zero_optimization": {"\\u001b[31m": 1}} // \x07 é'})
    done = run("check", ".", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 1
    assert "a\\x1b[2J\\n.json:1:24" in done.stdout
    assert not re.search("[\x1b\x07]", done.stdout)


def test_check_runs_no_code_and_imports_no_framework(tmp_path):
    code = script('open("ran", "w")\nimport helper\nL.Trainer().fit(Net())')
    write(tmp_path, {"train.py": code, "helper.py": 'open("ran", "w")'})
    program = (
        "import sys, zdoctor; zdoctor.check('.').assert_ok(); "
        "print(sorted({'torch', 'deepspeed', 'lightning', 'helper'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[]\n"
    assert sorted(os.listdir(tmp_path)) == ["helper.py", "train.py"]


def test_only_a_bug_shows_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("zdoctor.api.check.run_rules", lambda *_: 1 / 0)
    assert main(["check", str(MENDED)]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_rules_lists_every_rule_with_its_evidence():
    listed = json.loads(run("rules", "--format", "json").stdout)["rules"]
    assert [rule["name"] for rule in listed] == list(RULES)
    assert all((ROOT / rule["evidence"] / "bad").is_dir() for rule in listed)
    assert len(run("rules").stdout.splitlines()) == len(RULES)


def test_the_job_template_stops_before_the_job_when_the_check_fails(tmp_path):
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    def job(setup):
        command = [
            "bash",
            ROOT / "probes" / "preflight.sh",
            setup,
            "--cpu",
            "2",
            "--strategy",
            "ddp",
        ]
        command += ["--log-dir", tmp_path]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    broken, mended = job(BROKEN), job(MENDED)
    assert (broken.returncode, "PASS" in broken.stdout) == (1, False)
    assert (mended.returncode, "PASS" in mended.stdout) == (0, True)
