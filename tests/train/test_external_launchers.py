"""The trainer as one rank of a torchrun or srun job."""

import json
import os
import socket
import subprocess
import sys

import pytest
from support import TINY_GPT, ZDOCTOR, write
from training import bare_loop

from zdoctor.frontends.trainer_config.config import load_config


def losses(output):
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_concurrently(commands):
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
    """Run zdoctor as two tasks, with the environment variables that srun would set."""
    step = {
        "JOB_ID": "7",
        "STEP_ID": "0",
        "STEP_NUM_TASKS": "2",
        "STEP_NUM_NODES": "2",
        "LOCALID": "0",
    }
    shared = {f"SLURM_{name}": value for name, value in step.items()}
    shared.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", MASTER_PORT=str(free_port()))
    return run_concurrently(
        ([ZDOCTOR, *arguments], {**shared, "SLURM_PROCID": rank}) for rank in "01"
    )


@pytest.mark.slow
def test_two_torchrun_agents_start_a_run_and_srun_resumes_it(tmp_path):
    train = ["train", TINY_GPT, "--output", tmp_path, "--cpu", 2]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1]
    agent += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    first = [*train, "--strategy", "fsdp2", "--stop-at", 5]
    done = run_concurrently(
        ([*agent, "--node-rank", node, "-m", "zdoctor", *first], {}) for node in (0, 1)
    )
    assert [(code, "Checkpoint:" in out) for out, _, code in done] == [(0, True), (0, False)], done

    assert [(code, "already holds a run" in err) for _, err, code in srun(*train)] == [
        (2, True)
    ] * 2
    done = srun(*train, "--strategy", "zero2", "--resume", "--stop-at", 10)
    assert [code for *_, code in done] == [0, 0], done
    assert losses(tmp_path) == pytest.approx(bare_loop(load_config(TINY_GPT), 10), abs=1e-5)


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
    [(out, err, code)] = run_concurrently([([*agent, tmp_path / "job.py"], {})])
    assert code == 0, err
    during, after = map(float, out.split())
    assert during == pytest.approx(after, abs=1e-6)
