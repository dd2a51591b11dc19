"""Runs a probe's tasks in as few sets of ranks as their failures allow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zdoctor.environment.devices import Devices
from zdoctor.launch.events import log_of
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes.progress import Progress
from zdoctor.train import launcher
from zdoctor.train.user_code import UserCode

# A run that sends nothing for this long is hung. Imports from a slow disk must fit in it.
SILENCE_S = 300.0
_LEAST_SILENCE_S = 20.0


class Part(NamedTuple):
    label: str
    # A "module:function", which is called with the job, the code, the world and the arguments.
    task: str
    job: TrainConfig
    arguments: dict[str, Any]


@dataclass
class Ranks:
    supervisor: Supervisor
    devices: Devices
    progress: Progress
    peak_bytes: int = 0

    def one(self, part: Part, silence_s: float = SILENCE_S) -> Outcome:
        return self.each([part], silence_s=silence_s)[0]

    def each(
        self,
        parts: Sequence[Part],
        count: int | None = None,
        silence_s: float = SILENCE_S,
        is_last: bool = True,
    ) -> list[Outcome]:
        """A part that fails ends its ranks, and new ones take over. Past the time limit, the
        outcomes are empty.
        """
        outcomes: list[Outcome] = []
        devices = replace(self.devices, count=count or self.devices.count)
        while rest := parts[len(outcomes) :]:
            if self.supervisor.out_of_time:
                return outcomes + [Outcome([]) for _ in rest]
            # One hang must leave time for what comes after it.
            share = self.supervisor.time_left_s / (1 if is_last and len(rest) == 1 else 2)
            self.supervisor.silence_s = min(silence_s, max(share, _LEAST_SILENCE_S))
            task, (label, _, job, _) = "zdoctor.probes.worker.task_queue:run", rest[0]
            arguments = {"parts": [tuple(part) for part in rest]}
            with self.progress.steps(label) as show:
                whole = launcher.run_task(
                    self.supervisor, label, task, job, devices, UserCode(), arguments, show
                )
            used = (event["bytes"] for event in whole.of_kind("memory"))
            self.peak_bytes = max([self.peak_bytes, *used])
            outcomes += _split(whole, [part.label for part in rest])
        return outcomes


def _split(whole: Outcome, labels: list[str]) -> list[Outcome]:
    """The parts that began. The failure, if any, is the last one's."""
    outcomes = [
        Outcome([log_of(log.parent, label, rank) for rank, log in enumerate(whole.logs)])
        for label in labels
    ]
    reached: Counter[int] = Counter()
    for event in whole.events:
        reached[event["rank"]] += event["kind"] == "log"
        outcomes[reached[event["rank"]]].events.append(event)
    del outcomes[max(reached.values(), default=0) + 1 :]
    outcomes[-1].failure = whole.failure
    return outcomes
