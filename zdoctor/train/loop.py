"""The training loop. It knows no engine by name, and probes run this very loop."""

import json
import math
import time

import torch

from zdoctor.launch.events import emit
from zdoctor.model.job import Job
from zdoctor.train.data import Batches
from zdoctor.train.engines.base import Engine
from zdoctor.train.schedule import learning_rate
from zdoctor.train.store import RunFolder
from zdoctor.train.world import World


def train(
    job: Job, engine: Engine, world: World, folder: RunFolder, steps: range, save_last: bool
) -> None:
    batches = Batches(job, world.rank, world.size)
    every = job.checkpoint.every
    emit("phase", name="training")
    for step in steps:
        started = time.perf_counter()
        lr = learning_rate(job, step)

        micro_batches = batches.micro_batches(step)
        losses = [
            engine.accumulate(batch.to(world.device), last=number == len(micro_batches))
            for number, batch in enumerate(micro_batches, 1)
        ]
        applied = engine.step(lr)
        loss = _global_loss(world, torch.stack(losses).mean(), step)

        if world.rank == 0:
            seconds = round(time.perf_counter() - started, 6)
            metrics = {"step": step, "loss": loss, "lr": lr, "skipped": not applied}
            with open(folder.metrics, "a") as file:
                print(json.dumps({**metrics, "duration_s": seconds}), file=file)
            emit("step", **metrics)

        if save_last if step == steps[-1] else every and step % every == 0:
            _save(job, engine, world, folder, step)


def _global_loss(world: World, local: torch.Tensor, step: int) -> float:
    losses = world.gather(local)
    for rank, loss in enumerate(losses):
        if not math.isfinite(loss):
            emit("non-finite", step=step, source=rank)
            raise FloatingPointError(f"the loss is {loss} at step {step} on rank {rank}")
    return sum(losses) / len(losses)


def _save(job: Job, engine: Engine, world: World, folder: RunFolder, step: int) -> None:
    """All ranks must call this: each writes its own shard."""
    emit("phase", name="saving")
    if world.rank == 0:
        folder.clear_staging()
    world.barrier()
    engine.save(folder.staging_path())
    world.barrier()
    if world.rank == 0:
        folder.commit(step, world.size, job)
    emit("phase", name="training")
