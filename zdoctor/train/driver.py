"""Drives a training run from outside the ranks."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.job import UNSHARDED, Job
from zdoctor.train.devices import Devices
from zdoctor.train.store import RunFolder


def run_ranks(
    supervisor: Supervisor,
    name: str,
    job: Job,
    devices: Devices,
    folder: RunFolder,
    steps: range,
    *,
    save_last: bool,
    on_event: Callable[[Event], None],
) -> Outcome:
    """Train `steps` in new processes, from the checkpoint before the first one if it is not 1."""
    alone = job.strategy == UNSHARDED
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.rewind_metrics(steps.start - 1)
    # A file needs no free port, and opens none to the network.
    with tempfile.TemporaryDirectory(prefix="zdoctor-") as meeting_place:
        arguments = {
            "settings": asdict(job),
            "device_kind": devices.kind,
            "rendezvous": None if alone else str(Path(meeting_place, "store")),
            "output": str(folder.path.absolute()),
            "after_step": steps.start - 1,
            "last_step": steps[-1],
            "save_last": save_last,
        }
        world_size = 1 if alone else devices.count
        return supervisor.run(name, "zdoctor.train.rank:main", arguments, world_size, on_event)


def losses_of(outcome: Outcome) -> dict[int, float]:
    return {event["step"]: event["loss"] for event in outcome.of_kind("step")}


def unsupported(outcome: Outcome) -> str | None:
    """Why this hardware cannot run the job at all, if that is what stopped it."""
    return next((str(event["message"]) for event in outcome.of_kind("unsupported")), None)
