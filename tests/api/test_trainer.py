"""`zdoctor.Trainer`, the commands that use a checkpoint, and joining a launcher's ranks."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
from support import ROOT, TINY_GPT, ZDOCTOR, run, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training import along, bare_loop, job_of

import zdoctor
from zdoctor.frontends.trainer_config.config import load_job
from zdoctor.instrument.world import World
from zdoctor.launch.placement import find_placement
from zdoctor.model.train_config import UNSHARDED
from zdoctor.probes.plan import make_plan
from zdoctor.train import engines, models
from zdoctor.train.data import Batches
from zdoctor.train.user_code import UserCode

SPIRALS = ROOT / "examples" / "own-model"


def losses(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


@pytest.mark.slow
def test_the_example_that_hands_over_objects(tmp_path):
    done = subprocess.run(
        [sys.executable, SPIRALS / "spirals.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    best, right = (float(word.strip(";%")) for word in done.stdout.split() if word[0].isdigit())
    assert best < 0.2
    assert right > 90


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
    job = job_of(steps=60, data={"path": tmp_path / "abc.txt"}, tensorboard=True)
    ours = along(on_ranks, tmp_path / "run", "ddp:1 ddp:1", job, 30)
    done = run("predict", "run", "--input", "prompts.txt", "--max-new-tokens", 4, cwd=tmp_path)
    answers = [json.loads(line)["completion"] for line in done.stdout.splitlines()]
    assert answers == ["defg", "cdef", "abcd"]
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("loss")] == pytest.approx(ours)


def test_the_library_names_mistakes_before_any_rank_starts(tmp_path):
    with pytest.raises(zdoctor.UsageError, match=r"the config: optimizer.lrr .* did you mean lr"):
        zdoctor.Trainer({"optimizer": {"lrr": 1}})
    with pytest.raises(zdoctor.UsageError, match=r"model\.loss is"):
        zdoctor.Trainer(loss=lambda model, batch: 0)
    trainer = zdoctor.Trainer(data=[threading.Lock()], cpu=1, output=tmp_path)
    with pytest.raises(zdoctor.UsageError, match="data cannot be sent to the ranks"):
        trainer.fit()
    with pytest.raises(zdoctor.UsageError, match="no data to evaluate on"):
        trainer.evaluate()


def test_a_probe_says_which_of_the_configs_parts_it_leaves_out():
    plan = make_plan(load_job(str(SPIRALS / "spirals.yaml")), ["zero2"], ["fp32"], 2)
    assert plan.runs[0].model.is_built_in and not plan.runs[0].callbacks
    assert any("model and data, its validation, its callbacks" in note for note in plan.notes)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def all_of(commands):
    started = [
        subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for command, variables in commands
    ]
    try:
        return [(*each.communicate(timeout=200), each.returncode) for each in started]
    finally:
        for each in started:
            each.terminate()


def srun(*arguments):
    """Two tasks, with the variables that srun gives them."""
    step = {
        "JOB_ID": "7",
        "STEP_ID": "0",
        "STEP_NUM_TASKS": "2",
        "STEP_NUM_NODES": "2",
        "LOCALID": "0",
    }
    shared = {f"SLURM_{name}": value for name, value in step.items()}
    shared.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(free_port()))
    return all_of(([ZDOCTOR, *arguments], {**shared, "SLURM_PROCID": rank}) for rank in "01")


@pytest.mark.slow
def test_two_torchrun_agents_start_a_run_and_srun_resumes_it(tmp_path):
    train = ["train", TINY_GPT, "--output", tmp_path, "--cpu", 2]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1]
    agent += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    first = [*train, "--strategy", "fsdp2", "--stop-at", 5]
    done = all_of(([*agent, "--node-rank", node, "-m", "zdoctor", *first], {}) for node in (0, 1))
    assert [(code, "Checkpoint:" in out) for out, _, code in done] == [(0, True), (0, False)], done

    assert [(code, "already holds a run" in err) for _, err, code in srun(*train)] == [
        (2, True)
    ] * 2
    done = srun(*train, "--strategy", "zero2", "--resume", "--stop-at", 10)
    assert [code for *_, code in done] == [0, 0], done
    assert losses(tmp_path) == pytest.approx(bare_loop(load_job(TINY_GPT), 10), abs=1e-5)


def test_a_script_under_torchrun_may_start_several_tasks(tmp_path):
    script = f"""
        import zdoctor
        keys = {{"steps": 3, "validation": {{"path": {TINY_GPT!r}}}}}
        trainer = zdoctor.Trainer(keys, cpu=2, output={str(tmp_path / "run")!r})
        report, score = trainer.fit(), trainer.evaluate()
        if trainer.is_first_rank:
            print(report.validation_losses[3], score.loss)
    """
    write(tmp_path, {"job.py": script})
    agent = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    agent += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    [(out, err, code)] = all_of([([*agent, tmp_path / "job.py"], {})])
    assert code == 0, err
    during, after = map(float, out.split())
    assert during == pytest.approx(after, abs=1e-6)


def test_a_place_is_read_from_sruns_variables_but_not_from_sbatchs():
    assert find_placement({"SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_ID": "7"}) is None
    step = {"PROCID": "9", "LOCALID": "1", "STEP_NUM_TASKS": "16", "STEP_NUM_NODES": "2"}
    step.update(JOB_ID="7", STEP_ID="0", STEP_NODELIST="r[1,3]-gpu[07-09]-ib,big3")
    place = find_placement({f"SLURM_{name}": value for name, value in step.items()})
    assert (place.rank, place.world_size, place.local_rank, place.local_size) == (9, 16, 1, 8)
    assert place.address == "r1-gpu07-ib"


def test_a_step_reads_nothing_from_the_device(monkeypatch):
    """A meta tensor has no values, so any read of one would raise."""
    monkeypatch.setattr(torch, "autocast", lambda *_: contextlib.nullcontext())
    world = World(0, 1, torch.device("meta"))
    job = job_of(optimizer={"clip_value": 0.1})
    job = replace(job, strategy=UNSHARDED)
    engine = engines.create(models.build(job, UserCode(), None), job, world)
    loss = engine.accumulate(Batches(job, 0, 1).micro_batches(1)[0], 1.0, True)
    assert (loss.is_meta, engine.step(0.1)) == (True, True)
