"""The training loop. It knows no engine by name, and probes run this very loop."""

import json
import math
import threading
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
    job: Job,
    engine: Engine,
    world: World,
    folder: RunFolder,
    steps: range,
    save_last: bool,
    stop: threading.Event,
) -> None:
    """Once `stop` is set on any rank, all of them end the step, save and return."""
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
        means, stops = world.gather(torch.stack(losses).mean(), stop.is_set())
        loss = _global_loss(means, step)

        if world.rank == 0:
            seconds = round(time.perf_counter() - started, 6)
            metrics = {"step": step, "loss": loss, "lr": lr, "skipped": not applied}
            metrics["tokens_per_s"] = round(job.data.global_batch * job.model.context / seconds)
            with open(folder.metrics, "a") as file:
                print(json.dumps({**metrics, "duration_s": seconds}), file=file)
            emit("step", **metrics)

        if any(stops):
            _save(job, engine, world, folder, step)
            return
        if save_last if step == steps[-1] else every and step % every == 0:
            _save(job, engine, world, folder, step)


def _global_loss(losses: list[float], step: int) -> float:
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
