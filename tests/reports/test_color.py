"""When the text reports are coloured, and that colour changes nothing else."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from support import ROOT, ZDOCTOR, run, write

from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
from zdoctor.reports import probe_text
from zdoctor.reports.color import ansi

BROKEN = ROOT / "examples" / "broken"
FORCED = {"FORCE_COLOR": "1"}
RED_ERROR = "\x1b[1;31merror[fsdp-norm-clipping]\x1b[0m"


def without_color(text):
    return re.sub("\x1b\\[[0-9;]*m", "", text)


def on_a_terminal(*arguments, env):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", **env}
    with subprocess.Popen([ZDOCTOR, *arguments], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        output = b""
        # Reading fails once the command has closed its end.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize(
    ("env", "in_terminal", "in_pipe"),
    [
        ({}, True, False),
        ({"NO_COLOR": "1"}, False, False),
        ({"NO_COLOR": "", "FORCE_COLOR": ""}, True, False),
        (FORCED, True, True),
        ({**FORCED, "NO_COLOR": "1"}, False, False),
        ({"TERM": "dumb"}, False, False),
    ],
)
def test_the_environment_and_the_stream_decide(env, in_terminal, in_pipe):
    outputs = on_a_terminal("check", BROKEN, env=env), run("check", BROKEN, env=env).stdout
    for output, expected in zip(outputs, (in_terminal, in_pipe), strict=True):
        assert (RED_ERROR in output, "\x1b" in output) == (expected, expected)
        assert "error[fsdp-norm-clipping]" in output


@pytest.mark.parametrize(
    "command",
    [
        ["check", BROKEN, "--effective"],
        ["check", ROOT / "examples" / "fixed"],
        ["triage", "job.log"],
        ["explain", "batch-arithmetic"],
        ["rules"],
    ],
)
def test_colour_changes_no_text(command, tmp_path):
    write(tmp_path, {"job.log": "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"})
    coloured = run(*command, cwd=tmp_path, env=FORCED).stdout
    assert coloured != without_color(coloured) == run(*command, cwd=tmp_path).stdout


def test_files_patches_and_other_formats_have_no_colour(tmp_path):
    run("check", BROKEN, "--output=a.txt", "--also=text=b.txt", cwd=tmp_path, env=FORCED)
    texts = [(tmp_path / name).read_text() for name in ("a.txt", "b.txt")]
    for flags in (["--format=json"], ["--format=github"], ["--diff", "--unsafe-fixes"]):
        texts.append(run("check", BROKEN, *flags, env=FORCED).stdout)
    assert all("gradient_clip" in text and "\x1b" not in text for text in texts)


def test_a_patch_on_a_terminal_has_green_additions():
    output = on_a_terminal("check", BROKEN, "--diff", "--unsafe-fixes", env={})
    assert re.search('\x1b\\[32m\\+ +gradient_clip_algorithm: "?value', output)


def test_a_users_own_escape_codes_stay_text_among_ours(tmp_path):
    write(tmp_path, {"a\x1b[2J.json": '{"zero_optimization": {"\\u001b[31m": 1}}'})
    output = run("check", ".", cwd=tmp_path, env=FORCED).stdout
    assert "\x1b[1ma\\x1b[2J.json:1:24\x1b[0m" in output
    assert "\x1b[31m" not in output


def test_a_coloured_probe_keeps_its_columns():
    names = ("finished", "loss-falls", "parity", "checkpoint-round-trip", "gradient-norm")
    runs = [
        RunResult(
            strategy, "fp32", "cpu", 2, [ProbeCheck(n, status, "why", gap=0.1) for n in names]
        )
        for strategy, status in (("ddp", "pass"), ("zero2", "fail"), ("zero3", "unknown"))
    ]
    result = ProbeResult(runs, "2 CPU ranks", {}, [], "logs", [ProbeCheck("machine", "pass", "ok")])
    coloured = probe_text.render(result, ansi)
    assert "\x1b[1;31mFAIL\x1b[0m: 1 of 3 runs passed" in coloured
    assert without_color(coloured) == probe_text.render(result)
