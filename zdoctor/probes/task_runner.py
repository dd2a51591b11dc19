"""Run a probe's tasks on the ranks, reusing the same processes until a task fails."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from zdoctor.environment.devices import Devices
from zdoctor.launch.events import rank_log_path
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes.progress import Progress
from zdoctor.train import launcher
from zdoctor.train.user_code import UserCode

# A run that sends nothing for this long is hung. It must allow for imports from a slow disk.
SILENCE_S = 300.0
_MIN_SILENCE_S = 20.0


class RankTask(NamedTuple):
    """A function for every rank to call. `label` names its log files and its progress bar."""

    label: str
    # A "module:function", called as function(config, code, world, **arguments).
    function: str
    config: TrainConfig
    arguments: dict[str, Any]


@dataclass
class TaskRunner:
    """Runs tasks through the supervisor, and records the peak GPU memory of any rank."""

    supervisor: Supervisor
    devices: Devices
    progress: Progress
    peak_bytes: int = 0

    def run(self, task: RankTask, silence_s: float = SILENCE_S) -> Outcome:
        return self.run_all([task], silence_s=silence_s)[0]

    def run_all(
        self,
        tasks: Sequence[RankTask],
        count: int | None = None,
        silence_s: float = SILENCE_S,
        is_last: bool = True,
    ) -> list[Outcome]:
        """Run `tasks` in order on `count` ranks (by default, all), and return their outcomes.

        A failed task ends its processes, and new processes run the remaining tasks. Tasks that have
        not started by the time limit get empty outcomes. `is_last` says that nothing needs time
        after these tasks.
        """
        outcomes: list[Outcome] = []
        devices = replace(self.devices, count=count or self.devices.count)
        while remaining := tasks[len(outcomes) :]:
            if self.supervisor.out_of_time:
                return outcomes + [Outcome([]) for _ in remaining]
            # One hang must not use up the time of the tasks that follow.
            budget_s = self.supervisor.time_left_s / (1 if is_last and len(remaining) == 1 else 2)
            self.supervisor.silence_s = min(silence_s, max(budget_s, _MIN_SILENCE_S))
            function, (label, _, config, _) = "zdoctor.probes.worker.task_queue:run", remaining[0]
            arguments = {"tasks": [tuple(task) for task in remaining]}
            with self.progress.steps(label) as show:
                combined = launcher.run_task(
                    self.supervisor, label, function, config, devices, UserCode(), arguments, show
                )
            used = (event["bytes"] for event in combined.of_kind("memory"))
            self.peak_bytes = max([self.peak_bytes, *used])
            outcomes += _split(combined, [task.label for task in remaining])
        return outcomes


def _split(combined: Outcome, labels: list[str]) -> list[Outcome]:
    """Split the outcome of a task queue into one outcome for each task that started.

    A failure belongs to the last of them.
    """
    outcomes = [
        Outcome([rank_log_path(log.parent, label, rank) for rank, log in enumerate(combined.logs)])
        for label in labels
    ]
    reached: Counter[int] = Counter()
    for event in combined.events:
        reached[event["rank"]] += event["kind"] == "log"
        outcomes[reached[event["rank"]]].events.append(event)
    del outcomes[max(reached.values(), default=0) + 1 :]
    outcomes[-1].failure = combined.failure
    return outcomes
