"""The task that each rank runs."""

from pathlib import Path
from typing import Any

import torch

from zdoctor.launch.events import emit
from zdoctor.model.job import Job
from zdoctor.train import engines, loop
from zdoctor.train.engines.base import Unsupported
from zdoctor.train.gpt import GPT
from zdoctor.train.store import RunFolder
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
    # Built on the CPU from one seed, the model starts the same on every rank and device.
    torch.manual_seed(job.seed)
    try:
        engine = engines.create(GPT(job.model), job, world)
    except Unsupported as reason:
        emit("unsupported", message=str(reason))
        raise

    if after_step:
        emit("phase", name="loading")
        engine.load(folder.checkpoint_path(after_step))
    loop.train(job, engine, world, folder, range(after_step + 1, last_step + 1), save_last)

    emit("phase", name="shutdown")
    world.leave()
