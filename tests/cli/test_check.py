"""`zdoctor check`: exit codes, streams and reports."""

import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
from support import ROOT, TINY_GPT, run, script, write

BROKEN, FIXED = ROOT / "examples" / "broken", ROOT / "examples" / "fixed"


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
        ([FIXED, "--fail-on", "warning"], 0),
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


def test_the_command_avoids_the_slow_standard_modules():
    program = (
        "import sys; from zdoctor.cli.main import main; main(['check', '.', '--format=json']); "
        "print(sorted({'dataclasses', 'inspect', 'importlib.metadata'} & set(sys.modules)))"
    )
    folder = ROOT / "benchmarks" / "three-files"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=folder).endswith(b"\n[]\n")


def test_check_runs_no_code_and_imports_no_framework(tmp_path):
    code = script('open("ran", "w")\nimport helper\nL.Trainer().fit(Net())')
    write(tmp_path, {"train.py": code, "helper.py": 'open("ran", "w")'})
    program = (
        "import sys, zdoctor; zdoctor.check('.').assert_ok(); "
        "print(sorted({'torch', 'deepspeed', 'lightning', 'helper'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"[]\n"
    assert sorted(os.listdir(tmp_path)) == ["helper.py", "train.py"]
