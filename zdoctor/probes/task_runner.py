"""Run a probe's tasks on the ranks, reusing the same processes until a task fails."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zdoctor.environment.devices import Devices
from zdoctor.launch.events import rank_log_path
from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.train_config import UNSHARDED
from zdoctor.probes.cluster import Cluster
from zdoctor.probes.progress import Progress
from zdoctor.probes.tasks import QUEUE, RankTask
from zdoctor.train import launcher
from zdoctor.train.user_code import UserCode

# A run that sends nothing for this long is hung. It must allow for imports from a slow disk.
SILENCE_S = 300.0
_MIN_SILENCE_S = 20.0


@dataclass
class TaskRunner:
    """Runs tasks through the supervisor, and records the peak GPU memory of any rank."""

    supervisor: Supervisor
    devices: Devices
    progress: Progress
    cluster: Cluster | None = None
    peak_bytes: int = 0
    # The number of ranks that could not form a process group, and why. It is not tried again.
    start_failure: tuple[int, Failure] | None = None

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
            label, _, config, _ = remaining[0]
            size = 1 if config.strategy == UNSHARDED else devices.count
            if self.start_failure and size >= self.start_failure[0]:
                return outcomes + [Outcome([], failure=self.start_failure[1]) for _ in remaining]
            # One hang must not use up the time of the tasks that follow.
            budget_s = self.supervisor.time_left_s / (1 if is_last and len(remaining) == 1 else 2)
            self.supervisor.silence_s = silence_s
            self.supervisor.patience_s = max(budget_s, _MIN_SILENCE_S)
            arguments = {"tasks": [tuple(task) for task in remaining]}
            with self.progress.steps(label) as show:
                if self.cluster and size > 1:
                    combined = self.cluster.run_queue(label, remaining, show)
                else:
                    combined = launcher.run_task(
                        self.supervisor, label, QUEUE, config, devices, UserCode(), arguments, show
                    )
            has_started = {*combined.last_phases().values()} - {"rendezvous"}
            if combined.failure and not has_started:
                self.start_failure = size, combined.failure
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
