"""Evaluating and predicting from a checkpoint."""

import json

import own
import pytest
from support import ROOT, run, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import config_from, train_along
from user_model_runs import plain_loop, user_config

from zdoctor.train.checkpoint.run_dir import find_checkpoint

SPIRALS = ROOT / "examples" / "own-model"


def test_the_example_that_names_import_paths(tmp_path):
    config = SPIRALS / "spirals.yaml"
    flags = ["--cpu", 1, "--strategy", "ddp", "--set", "deepspeed=null"]
    assert run("train", config, *flags, "--stop-at", 50, cwd=tmp_path).returncode == 0
    refused = run("predict", "runs/spirals", cwd=tmp_path)
    assert (refused.returncode, "pass its config with --config" in refused.stderr) == (2, True)
    done = run("predict", "runs/spirals", "--config", config, *flags, "--output", "a", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "")
    rows = [json.loads(line)["prediction"] for line in (tmp_path / "a").read_text().splitlines()]
    assert (len(rows), set(rows)) == (200, {0, 1})
    again = run("predict", "runs/spirals", "--config", config, "--output", "a", cwd=tmp_path)
    assert (again.returncode, "--force" in again.stderr) == (2, True)


def test_the_built_in_gpt_continues_prompts_from_a_file(on_ranks, tmp_path):
    write(tmp_path, {"abc.txt": "abcdefgh" * 100, "prompts.txt": "abc\r\n\r\nefghab\r\nh"})
    job = config_from(steps=60, data={"path": tmp_path / "abc.txt"}, tensorboard=True)
    ours = train_along(on_ranks, tmp_path / "run", "ddp:1 ddp:1", job, 30)
    done = run("predict", "run", "--input", "prompts.txt", "--max-new-tokens", 4, cwd=tmp_path)
    answers = [json.loads(line)["completion"] for line in done.stdout.splitlines()]
    assert answers == ["defg", "cdef", "abcd"]
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(ours)


def test_evaluate_and_predict_from_zero3_on_other_ranks(on_ranks, tmp_path):
    validation = {"factory": "own:points", "arguments": {"count": 13, "seed": 1}}
    job = user_config(model={"predict": "own:answers"}, validation=validation)
    train_along(on_ranks, tmp_path, "zero3:2", job)
    model, held_out = plain_loop(job, 2)[1], own.points(13, 1).tensors
    saved, output = find_checkpoint(tmp_path, print).path, tmp_path / "answers"

    [score, *_] = on_ranks.task("evaluate", "zero3", 3, job, checkpoint=saved).of_kind("score")
    assert score["samples"] == 13
    assert score["loss"] == pytest.approx(own.error(model, held_out).item(), abs=1e-5)
    asked = {"checkpoint": saved, "prompts": None, "max_new_tokens": 1, "output": output}
    assert on_ranks.task("predict", "fsdp2", 2, job, **asked).failure is None
    rows = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
    assert rows == pytest.approx(model(held_out[0]).tolist(), abs=1e-5)
