"""Weights & Biases and MLflow, offline, over a resume."""

import json
import sqlite3

import pytest
from support import ROOT, TINY_GPT, run

TRACKERS = ROOT / ".venv" / "trackers"
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
OFFLINE |= {"MLFLOW_DISABLE_TELEMETRY": "true", "PYTHONPATH": str(TRACKERS)}


@pytest.mark.slow
def test_both_get_every_step_of_one_run(tmp_path):
    flags = [
        "--cpu",
        2,
        "--output",
        "run",
        "--set",
        "wandb=true",
        "--set",
        "mlflow=true",
        "--resume",
    ]
    variables = {**OFFLINE, "HOME": str(tmp_path)}
    for last, strategy in ((2, "ddp"), (4, "zero2")):
        more = ["--stop-at", last, "--strategy", strategy]
        done = run("train", TINY_GPT, *flags, *more, cwd=tmp_path, env=variables)
        assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr + done.stdout
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]

    query = "select run_uuid, step, value from metrics where key = 'loss' order by step"
    rows = sqlite3.connect(tmp_path / "run/mlflow.db").execute(query).fetchall()
    identity = (tmp_path / "run/mlflow-id").read_text()
    assert rows == [(identity, step, loss) for step, loss in enumerate(losses, 1)]

    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [file.stem for file in files] == [f"run-{(tmp_path / 'run/wandb-id').read_text()}"] * 2
    logged = b"".join(file.read_bytes() for file in files)
    assert all(repr(loss).encode() in logged for loss in losses)


def test_a_missing_tracker_is_named_before_the_ranks_start(tmp_path):
    done = run("train", TINY_GPT, "--set", "mlflow=true", cwd=tmp_path)
    assert (done.returncode, "pip install mlflow" in done.stderr) == (2, True)
