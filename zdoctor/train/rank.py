"""The task that each rank runs."""

import signal
import threading
from pathlib import Path
from typing import Any

import torch

from zdoctor.launch.events import emit
from zdoctor.model.job import Job, zero_stage
from zdoctor.train import engines, loop
from zdoctor.train.engines.base import Engine, Unsupported
from zdoctor.train.gpt import GPT
from zdoctor.train.saved import open_state
from zdoctor.train.store import Checkpoint, RunFolder
from zdoctor.train.world import World


def main(
    settings: dict[str, Any],
    device_kind: str,
    rendezvous: str | None,
    output: str,
    after_step: int,
    last_step: int,
    save_last: bool,
) -> None:
    job, folder = Job.from_dict(settings), RunFolder(Path(output))
    emit("phase", name="rendezvous")
    world = World.join(device_kind, rendezvous)

    emit("phase", name="set-up")
    try:
        engine = _set_up(job, world, folder.checkpoint(after_step) if after_step else None)
    except Unsupported as reason:
        emit("unsupported", message=str(reason))
        raise

    stop = threading.Event()
    if save_last:
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
    loop.train(job, engine, world, folder, range(after_step + 1, last_step + 1), save_last, stop)

    emit("phase", name="shutdown")
    world.leave()


def _set_up(job: Job, world: World, checkpoint: Checkpoint | None) -> Engine:
    # Built on the CPU from one seed, the model starts the same on every rank and device.
    torch.manual_seed(job.seed)
    model = GPT(job.model, job.activation_checkpointing)
    if checkpoint is None:
        return engines.create(model, job, world)
    if _engine_can_load(checkpoint, job, world):
        engine = engines.create(model, job, world)
        emit("phase", name="loading")
        engine.load(checkpoint.path)
        return engine
    emit("phase", name="loading")
    saved = open_state(checkpoint)
    for name, tensor in model.state_dict().items():
        tensor.copy_(saved.weight(name))
    engine = engines.create(model, job, world)
    engine.adopt(saved)
    return engine


def _engine_can_load(checkpoint: Checkpoint, job: Job, world: World) -> bool:
    """Torch's engines share one format. ZeRO has a layout for each stage and rank count."""
    stage = zero_stage(job.strategy)
    return stage == zero_stage(checkpoint.job.strategy) and (
        stage is None or checkpoint.world_size == world.size
    )
