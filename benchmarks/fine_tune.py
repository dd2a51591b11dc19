"""Compare a LoRA chat fine-tune's speed and peak memory with TRL's SFTTrainer and a bare loop.

    python benchmarks/fine_tune.py [--steps 6] [--rounds 3] [--accumulation 2] [--checkpointing]

Each trainer runs in a new process on one CPU rank, in fp32, with the same chats and LoRA. They take
turns, and each figure is the median of the rounds. The speed leaves out the first two steps. The
memory is the process's largest resident size. The bare loop gets zdoctor's micro-batches and loss
function ready-made, so it shows what the trainer's loop adds.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

from tabulate import tabulate

from zdoctor.frontends.trainer_config.config import load_config
from zdoctor.launch.events import FD_VARIABLE
from zdoctor.model.train_config import TrainConfig

ROOT = Path(__file__).parents[1]
MODEL, MICRO_BATCH, WARM_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 2


def write_chats(path, count):
    """Write chats of one to three turns, with answers that are longer than the questions."""
    chance, words = random.Random(0), (ROOT / "zdoctor/train/sample.txt").read_text().split()

    def message(role, most):
        start = chance.randrange(len(words) - most)
        return {"role": role, "content": " ".join(words[start:][: chance.randint(most // 4, most)])}

    with open(path, "w") as file:
        for _ in range(count):
            turns = [("user", 20), ("assistant", 50)] * chance.randint(1, 3)
            print(json.dumps({"messages": [message(*each) for each in turns]}), file=file)


def one_rank(folder):
    from zdoctor.instrument.world import World

    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    os.environ[FD_VARIABLE] = str(os.open(os.devnull, os.O_WRONLY))
    return World.join("cpu", str(folder / "store"))


def with_zdoctor(job, folder, tick):
    from zdoctor.train import worker
    from zdoctor.train.user_code import UserCode

    steps = range(1, job.steps + 1)
    loop = worker.build_loop(job, UserCode(), one_rank(folder), folder, steps)
    step = loop.engine.step
    loop.engine.step = lambda lr: (step(lr), tick())[0]
    loop.train(steps, save_last=False)


def with_bare_loop(job, folder, tick):
    import torch

    from zdoctor.train import models
    from zdoctor.train.data import LoaderFactory
    from zdoctor.train.user_code import UserCode

    loader = LoaderFactory(job, UserCode(), one_rank(folder)).training()
    batches = [loader.local_batch(step) for step in range(job.steps)]
    model = models.build(job, UserCode(), None)
    model.materialize(model.root)
    trained = [each for each in model.root.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.optimizer.lr)
    for batch in batches:
        for each in batch.batches:
            (model.root(each.batch) * each.weight / batch.weight).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick()


def with_trl(job, folder, tick):
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            tick()

    sys.path.append(str(ROOT / "tests" / "helpers"))
    checkpointing = job.activation_checkpointing
    new_trainer = import_module("chats").sft_trainer
    new_trainer(job, folder, [Timer()], gradient_checkpointing=checkpointing).train()


TRAINERS = {"zdoctor": with_zdoctor, "SFTTrainer": with_trl, "bare loop": with_bare_loop}


def measure(name, settings, folder):
    """Run one trainer in this process, and print its seconds and its peak bytes."""
    ticks, job = [], TrainConfig.from_dict(json.loads(settings))
    TRAINERS[name](job, Path(folder), lambda: ticks.append(time.perf_counter()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(json.dumps([ticks[-1] - ticks[WARM_STEPS - 1], peak]))


def in_new_process(name, job):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", name, json.dumps(asdict(job)), folder]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def timed_tokens(job):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lines = Path(job.data.path).read_text().splitlines()[WARM_STEPS * job.data.global_batch :]
    chats = [json.loads(line)["messages"] for line in lines]
    return sum(map(len, tokenizer.apply_chat_template(chats, return_dict=True)["input_ids"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--checkpointing", action="store_true", help="recompute the activations")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    size = MICRO_BATCH * arguments.accumulation
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        write_chats(file.name, arguments.steps * size)
        data = {"path": file.name, "shuffle": False, "global_batch": size}
        model = {"pretrained": MODEL, "lora": {"rank": 8}, "context": 1024}
        job = load_config({"zdoctor": 2, "model": model, "data": data}).with_steps(arguments.steps)
        job = replace(job, activation_checkpointing=arguments.checkpointing)
        rounds = [[in_new_process(name, job) for name in TRAINERS] for _ in range(arguments.rounds)]
        tokens = timed_tokens(job)
    medians = [
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)
    ]
    their_seconds, their_peak = medians[1]
    rows = [
        (name, tokens / seconds, their_seconds / seconds, peak / 2**30, peak / their_peak)
        for name, (seconds, peak) in zip(TRAINERS, medians, strict=True)
    ]
    print(tabulate(rows, ("trainer", "tokens/s", "ratio", "peak GiB", "ratio"), floatfmt=".2f"))


if __name__ == "__main__":
    main()
