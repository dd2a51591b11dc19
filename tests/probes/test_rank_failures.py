"""A probe blames the rank that dies or stalls, and leaves no process behind."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from probing import notes, statuses
from support import ZDOCTOR, faulty, is_alive

import zdoctor
from zdoctor.launch import supervisor


@pytest.mark.parametrize(
    ("fault", "message"),
    [("killed", "signal 9"), ("runs-out-of-memory", "in runs_out_of_memory (")],
)
def test_only_the_rank_that_died_is_blamed_and_other_runs_continue(probe, fault, message):
    code, report = probe("--strategy", "zero1,ddp,zero2", faults=[fault])
    before, broken, after = report["runs"]
    assert (code, statuses(broken)) == (1, "fail unknown unknown unknown")
    assert broken["checks"][0]["ranks"] == [1]
    assert message in broken["checks"][0]["detail"]
    assert "ddp-fp32.rank1.log" in broken["checks"][0]["detail"]
    assert before["status"] == after["status"] == "pass"


def test_only_the_stalled_rank_is_blamed_and_the_next_run_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_S", 3.0)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_STEPS", 3)
    for name, value in faulty("hangs", "is-stopped", "stalls-in-step").items():
        monkeypatch.setenv(name, value)
    report = zdoctor.probe(cpu=3, strategy="ddp,fsdp1,zero2", log_dir=tmp_path)
    hung, stopped, stalled = (run.checks[0] for run in report.runs)
    assert [check.ranks for check in (hung, stopped, stalled)] == [(1,), (1,), (0,)]
    assert "during training; rank 1 stalled in hangs (sitecustomize.py:" in hung.detail
    assert "rank 1 stalled and does not answer" in stopped.detail
    with pytest.raises(AssertionError, match="stalls_in_step"):
        report.assert_ok()


@pytest.mark.parametrize(
    ("stop", "code"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9), ("timeout", 1)],
)
def test_no_rank_outlives_the_command(stop, code, tmp_path):
    flags = ["--timeout", "25"] if stop == "timeout" else []
    command = subprocess.Popen(
        [ZDOCTOR, "probe", "--cpu", "2", "--strategy", "ddp", "--log-dir", ".", *flags],
        cwd=tmp_path,
        env={**os.environ, **faulty("hangs")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell that runs the tests in the background leaves SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (tmp_path / "hanging").exists():
        assert command.poll() is None
        time.sleep(0.05)
    descendants = psutil.Process(command.pid).children(recursive=True)
    assert len(descendants) == 3
    if stop != "timeout":
        command.send_signal(stop)
    output, _ = command.communicate(timeout=120)

    assert command.returncode == code
    assert "Traceback" not in output
    if stop == signal.SIGKILL:
        psutil.wait_procs(descendants, timeout=2)
    assert not any(map(is_alive, descendants))
    if stop == "timeout":
        assert "during training; rank 1 stalled" in " ".join(output.split())
        [log] = tmp_path.glob("*/ddp-fp32.rank1.log")
        assert "in hangs" in log.read_text()


def test_a_rank_that_waits_for_a_subprocess_is_named_with_it(probe, monkeypatch):
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_S", 3.0)
    monkeypatch.setattr(supervisor, "_STEP_SILENCE_STEPS", 3)
    _, report = probe("--strategy", "ddp", faults=["hangs-in-a-subprocess"])
    finished = report["runs"][0]["checks"][0]
    assert finished["ranks"] == [1]
    assert "stalled in hangs_in_a_subprocess (" in finished["detail"]
    assert "waiting for the command `sleep 600`" in finished["detail"]


def test_ranks_that_cannot_form_a_group_are_started_only_once(probe):
    _, report = probe("--strategy", "ddp,fsdp1,fsdp2", faults=["nccl-fails"])
    assert [(each["name"], each["status"]) for each in report["checks"][1:]] == [
        ("arithmetic", "unknown"),
        ("collectives", "fail"),
    ]
    assert {log.name.split(".")[0] for log in Path().glob("logs/*/*.rank1.log")} == {"devices"}
    assert "No run took a training step" in notes(report)
