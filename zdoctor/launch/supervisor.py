"""Run tasks on groups of ranks, and report crashes, stalls and timeouts.

The supervisor's process holds no CUDA context, and survives any failure of a rank.
"""

from __future__ import annotations

import math
import signal
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zdoctor.launch import stalls
from zdoctor.launch.coordinator import Coordinator
from zdoctor.launch.events import Event, rank_log_path, wait_readable
from zdoctor.launch.local_workers import ForkServerDied, LocalWorkers
from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.launch.placement import Placement

# After one rank fails, how long the others get to report their own errors.
_GRACE_S = 1.0
_STATUS_WAIT_S = 1.0
# Once training steps are being reported, a pause is a stall if it lasts at least this many seconds
# and this many times the slowest step.
_STEP_SILENCE_S = 20.0
_STEP_SILENCE_STEPS = 20
# Outside training steps, a pause shorter than this at the time limit does not indicate a stall.
_NORMAL_PAUSE_S = 5.0


class Supervisor:
    """Starts and monitors ranks. As a context manager, it kills all of them on exit.

    `deadline` is a `time.monotonic()` value by which every run must end. `silence_s` is the longest
    time allowed between two events of a run. `variables_of` returns extra environment variables for
    a rank. With a `placement`, the supervisor starts only that rank of each run, and the
    `coordinator`, once set, starts the others.
    """

    def __init__(
        self,
        log_dir: Path,
        *,
        environment: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        deadline: float = math.inf,
        silence_s: float = math.inf,
        placement: Placement | None = None,
        variables_of: Callable[[int], Mapping[str, str]] = lambda rank: {},
    ) -> None:
        self._placement, self._variables_of = placement, variables_of
        self.log_dir = log_dir.absolute()
        self.workers = LocalWorkers(self.log_dir / "imports.log", environment or {}, preload)
        self.coordinator: Coordinator | None = None
        self._deadline = deadline
        self.silence_s = silence_s
        self._unread: deque[Event] = deque()
        # The ranks of this run that have not exited.
        self._alive: set[int] = set()

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def time_left_s(self) -> float:
        return self._deadline - time.monotonic()

    def run(
        self,
        name: str,
        task: str,
        arguments: Mapping[str, Any],
        world_size: int,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> Outcome:
        """Call `task`, a "module:function", in `world_size` new processes and wait for them."""
        self.log_dir.mkdir(parents=True, exist_ok=True)
        outcome = Outcome([rank_log_path(self.log_dir, name, rank) for rank in range(world_size)])
        request = {"task": task, "arguments": arguments, "world_size": world_size}
        ranks = [self._placement.rank] if self._placement else [*range(world_size)]
        shared = self._placement.variables if self._placement else {}
        self._alive = set(ranks)
        if self.coordinator and world_size > 1:
            shared.update(self.coordinator.start(request, name))
            self._alive.update(self.coordinator.connections)
            for rank, handshake in self.coordinator.handshakes.items():
                outcome.logs[rank] = rank_log_path(Path(handshake["logs"]), name, rank)
        rank_requests = [
            (r, str(outcome.logs[r]), {**shared, **self._variables_of(r)}) for r in ranks
        ]
        try:
            self.workers.send({**request, "ranks": rank_requests})
            self._watch(outcome, on_event)
        except ForkServerDied:
            detail = f"the fork server that starts the ranks died (log: {self.workers.log})"
            outcome.failure = Failure(detail)
            self._stop()
        return outcome

    def signal_ranks(self, number: int) -> None:
        """Send signal `number` to every rank, on this node and on the others."""
        self.workers.signal(number)
        if self.coordinator:
            self.coordinator.broadcast("signal", number=number)

    def _watch(self, outcome: Outcome, on_event: Callable[[Event], None]) -> None:
        """Collect events in `outcome` until all ranks exit, one fails, or a timeout passes."""
        grace_ends = math.inf
        timeout_s, slowest_s, normal_pause_s = self.silence_s, 0.0, _NORMAL_PAUSE_S
        while self._alive:
            since = time.monotonic()
            event = self._receive(min(self._deadline, grace_ends, since + timeout_s))
            if event is None:
                break
            timeout_s, normal_pause_s = self.silence_s, _NORMAL_PAUSE_S
            if event["kind"] == "step" and timeout_s < math.inf:
                slowest_s = max(slowest_s, event["duration_s"])
                timeout_s = min(timeout_s, max(_STEP_SILENCE_S, _STEP_SILENCE_STEPS * slowest_s))
                normal_pause_s = max(_STATUS_WAIT_S, 2 * slowest_s)
            outcome.events.append({**event, "time": time.monotonic()})
            on_event(event)
            if event["kind"] == "exit":
                self._alive.discard(event["rank"])
            elif event["kind"] == "log":
                rank = event["rank"]
                outcome.logs[rank] = rank_log_path(outcome.logs[rank].parent, event["name"], rank)
            if event["kind"] in ("error", "exit") and outcome.first_failure():
                grace_ends = min(grace_ends, time.monotonic() + _GRACE_S)
        outcome.failure = outcome.first_failure()
        if self._alive:
            is_normal_pause = self.out_of_time and time.monotonic() - since < normal_pause_s
            outcome.failure = outcome.failure or self._explain_stall(
                outcome, timeout_s, is_normal_pause
            )
            # The next run gets a new fork server, so that it cannot receive this run's events.
            self._stop()

    def _receive(self, until: float) -> Event | None:
        """Return the next event from any rank, or None if none arrives by `until`."""
        connections = self.coordinator.connections if self.coordinator else {}
        while not self._unread:
            for rank in self._alive & connections.keys():
                if not connections[rank].is_open:
                    return {"kind": "exit", "rank": rank, "code": None}
            if (wait_s := until - time.monotonic()) <= 0:
                return None
            for ready in wait_readable(
                [self.workers, *(e for e in connections.values() if e.is_open)], wait_s
            ):
                is_local = ready is self.workers
                self._unread += (
                    ready.read()
                    if is_local or not self.coordinator
                    else self.coordinator.read(ready)
                )
        return self._unread.popleft()

    def _explain_stall(self, outcome: Outcome, timeout_s: float, is_normal_pause: bool) -> Failure:
        """Describe a timeout, naming the stalled rank if one can be identified.

        `api/ranks.py` edits this text, and scripts/write_compatibility.py searches it for "the time
        limit passed".
        """
        reason = (
            "the time limit passed" if self.out_of_time else f"no progress for {timeout_s:.0f} s"
        )
        if not outcome.of_kind("started"):
            return Failure(
                f"{reason} while the frameworks were being imported",
                hit_time_limit=self.out_of_time,
            )
        alive = set(self._alive)
        statuses, is_progressing = self._query_ranks(self._alive)
        is_progressing |= is_normal_pause
        stalled = [] if is_progressing else stalls.stalled_ranks(alive, statuses)
        phases = " and ".join(dict.fromkeys(outcome.last_phase(rank) for rank in stalled or alive))
        if not stalled:
            logs = str(outcome.logs[0]).removesuffix("0.log") + "*.log"
            state = (
                "the ranks were still running"
                if is_progressing
                else "no stalled rank could be identified"
            )
            detail = f"{reason} during {phases}; {state}, and each rank's stack is in {logs}"
            return Failure(detail, hit_time_limit=is_progressing and self.out_of_time)
        rank = stalled[0]
        location = "and does not answer: it is stopped, or in a call that holds the GIL"
        if rank in statuses:
            location = f"in {statuses[rank]['message']}"
        detail = (
            f"{reason} during {phases}; rank {rank} stalled {location} (log: {outcome.logs[rank]})"
        )
        return Failure(detail, tuple(stalled))

    def _query_ranks(self, alive: set[int]) -> tuple[dict[int, Event], bool]:
        """Ask the ranks for their status, and make each dump its stack to its log.

        Return the statuses by rank, and whether other events showed that the run is still
        progressing. Ranks that exit in the meantime are removed from `alive`.
        """
        self.signal_ranks(signal.SIGUSR1)
        self.signal_ranks(stalls.STATUS_SIGNAL)
        statuses, is_progressing, until = {}, False, time.monotonic() + _STATUS_WAIT_S
        while event := self._receive(until):
            if event["kind"] == "rank-status" and event["rank"] in alive:
                statuses[event["rank"]] = event
            elif event["kind"] == "exit":
                alive.discard(event["rank"])
            else:
                is_progressing = True
        return statuses, is_progressing

    def _stop(self) -> None:
        if self.coordinator:
            self.coordinator.broadcast("stop")
        self.workers.stop()
        self._unread.clear()
