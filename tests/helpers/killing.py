"""Kills `zdoctor train` at random moments, and starts it again with the same command."""

import contextlib
import json
import random
import subprocess
import time

import psutil
from support import TINY_GPT, ZDOCTOR, is_alive

from zdoctor.train.checkpoint.run_dir import RunDir

# At a higher rate, rounding errors grow over thousands of steps until no two engines agree.
SETTINGS = ["steps=100000", "checkpoint.every=1", "optimizer.lr=1e-4"]
# The process to kill is the command, its newest process, or all of them at once.
VICTIMS = (slice(1), slice(-1, None), slice(None))


def command(output, strategy, background):
    settings = [*SETTINGS, f"checkpoint.background={background}"]
    flags = ["--cpu", "2", "--output", str(output), "--strategy", strategy, "--resume"]
    return [ZDOCTOR, "train", TINY_GPT, *flags, *(f"--set={each}" for each in settings)]


def losses(output):
    lines = (output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def newest_step(output):
    """Return the step of the newest checkpoint, which must be complete."""
    checkpoint, damaged = RunDir(output).newest_checkpoint()
    assert not damaged, damaged
    return checkpoint.step if checkpoint else 0


def kill_once(output, strategies, chance):
    """Start or resume the run, and kill it. Return the newest step that had been saved by then."""
    words = command(output, chance.choice(strategies), chance.random() < 0.5)
    metrics, before = output / "metrics.jsonl", newest_step(output)
    process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    # One kill in five comes during the start. The others come while it trains and saves.
    if chance.random() < 0.2:
        time.sleep(chance.uniform(0, 4))
    else:
        next(line for line in process.stderr if line.startswith("Training steps"))
        time.sleep(0.5)
        while not (metrics.exists() and metrics.read_text().count("\n") > before):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.6))
    saved = max((int(path.name[5:]) for path in output.glob("checkpoints/step-*")), default=0)
    everyone = [process, *process.children(recursive=True)]
    for victim in everyone[chance.choice(VICTIMS)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    process.communicate(timeout=120)
    deadline = time.monotonic() + 60
    while any(map(is_alive, everyone)):
        assert time.monotonic() < deadline, "a process outlives the command"
        time.sleep(0.05)
    return saved


def survive(output, kills, strategies, seed=0):
    """Return the losses of a run that was killed so often, and how many checkpoints were lost."""
    chance, lost = random.Random(seed), 0
    for _ in range(kills):
        lost += kill_once(output, strategies, chance) > newest_step(output)
    last = ["--stop-at", str(newest_step(output) + 2)]
    subprocess.run([*command(output, strategies[0], False), *last], check=True, capture_output=True)
    return losses(output), lost
