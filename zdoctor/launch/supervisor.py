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
from zdoctor.launch.coordinator import Connection, Coordinator
from zdoctor.launch.events import Event, rank_log_path, wait_readable
from zdoctor.launch.local_workers import ForkServerDied, LocalWorkers
from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.launch.placement import Placement

# After one rank fails, how long the others get to report their own errors.
_GRACE_S = 1.0
_STATUS_WAIT_S = 0.7
_STACK_DUMP_S = 0.2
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
    a rank. With a `placement`, the supervisor starts only that rank of each run.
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
        # A shorter limit, to save time for later runs. A run that only exceeds it may be slow.
        self.patience_s = math.inf
        self._remote: Mapping[int, Connection] = {}
        self._unread: deque[Event] = deque()
        # The ranks of this run that have not exited.
        self._alive: set[int] = set()

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.stop()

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
        outcome = Outcome([rank_log_path(self.log_dir, name, rank) for rank in range(world_size)])
        ranks = [self._placement.rank] if self._placement else range(world_size)
        shared = self._placement.variables if self._placement else {}
        listed = [(r, str(outcome.logs[r]), {**shared, **self._variables_of(r)}) for r in ranks]
        request = {"task": task, "arguments": arguments, "world_size": world_size, "ranks": listed}
        return self.run_request(request, outcome, on_event)

    def run_request(
        self,
        request: Event | None,
        outcome: Outcome,
        on_event: Callable[[Event], None] = lambda event: None,
        remote: Mapping[int, Connection] | None = None,
        until: Callable[[], float] | None = None,
    ) -> Outcome:
        """Start the ranks of a request to the fork server, and wait for them and for `remote`.

        `remote` has the connection of each rank that the coordinator has started. With `until`, the
        ranks do not depend on each other: a failure ends only its own rank, and all are waited for
        until the `time.monotonic()` value that it returns.
        """
        self.log_dir.mkdir(parents=True, exist_ok=True)
        self._remote = remote or {}
        self._alive = {*self._remote, *(rank for rank, *_ in (request or {}).get("ranks", ()))}
        try:
            if request:
                self.workers.send(request)
            if until:
                self._collect(outcome, on_event, until)
            else:
                self._watch(outcome, on_event)
        except ForkServerDied:
            detail = f"the fork server that starts the ranks died (log: {self.workers.log})"
            outcome.failure = Failure(detail)
            self.workers.stop()
            self._end_run()
        return outcome

    def signal_ranks(self, number: int) -> None:
        """Send signal `number` to every rank, on this node and on the others."""
        self.workers.signal(number)
        if self.coordinator:
            self.coordinator.broadcast("signal", number=number)

    def _record(self, event: Event, outcome: Outcome, on_event: Callable[[Event], None]) -> None:
        outcome.events.append({**event, "time": time.monotonic()})
        on_event(event)
        if event["kind"] == "exit":
            self._alive.discard(event["rank"])
        elif event["kind"] == "log":
            rank = event["rank"]
            outcome.logs[rank] = rank_log_path(outcome.logs[rank].parent, event["name"], rank)

    def _collect(
        self, outcome: Outcome, on_event: Callable[[Event], None], until: Callable[[], float]
    ) -> None:
        while self._alive and (event := self._receive(min(self._deadline, until()))):
            self._record(event, outcome, on_event)
        if self._alive:
            self.signal_ranks(signal.SIGUSR1)
            time.sleep(_STACK_DUMP_S)
            self._end_run()

    def _watch(self, outcome: Outcome, on_event: Callable[[Event], None]) -> None:
        """Collect events in `outcome` until all ranks exit, one fails, or a timeout passes."""
        grace_ends, done = math.inf, set()
        timeout_s, slowest_s, normal_pause_s = self.silence_s, 0.0, _NORMAL_PAUSE_S
        is_stepping = False
        while self._alive:
            since = time.monotonic()
            wait_s = min(timeout_s, self.patience_s)
            event = self._receive(min(self._deadline, grace_ends, since + wait_s))
            if event is None:
                break
            timeout_s, normal_pause_s = self.silence_s, _NORMAL_PAUSE_S
            if is_stepping := event["kind"] == "step" and timeout_s < math.inf:
                slowest_s = max(slowest_s, event["duration_s"])
                timeout_s = min(timeout_s, max(_STEP_SILENCE_S, _STEP_SILENCE_STEPS * slowest_s))
                normal_pause_s = max(_GRACE_S, 2 * slowest_s)
            self._record(event, outcome, on_event)
            if event["kind"] == "done":
                done.add(event["rank"])
            elif event["kind"] in ("error", "exit") and event["rank"] not in done:
                grace_ends = min(grace_ends, time.monotonic() + _GRACE_S)
        outcome.failure = outcome.first_failure()
        if self._alive:
            pause_s = time.monotonic() - since
            pause = stalls.Pause(
                pause_s,
                self.out_of_time,
                is_normal=self.out_of_time and pause_s < normal_pause_s,
                may_be_slow=pause_s < timeout_s and not is_stepping,
            )
            outcome.failure = outcome.failure or self._explain_stall(outcome, pause)
            self._end_run()

    def _receive(self, until: float) -> Event | None:
        """Return the next event from any rank, or None if none arrives by `until`."""
        while not self._unread:
            remote = {rank: self._remote[rank] for rank in self._alive & self._remote.keys()}
            if lost := [rank for rank, connection in remote.items() if not connection.is_open]:
                self._unread += ({"kind": "exit", "rank": rank, "code": None} for rank in lost)
                break
            if (wait_s := until - time.monotonic()) <= 0:
                return None
            local = [self.workers] * self.workers.is_running
            for ready in wait_readable([*local, *{*remote.values()}], wait_s):
                is_remote = ready is not self.workers and self.coordinator
                self._unread += is_remote.read(ready) if is_remote else ready.read()
        return self._unread.popleft()

    def _explain_stall(self, outcome: Outcome, pause: stalls.Pause) -> Failure:
        if not outcome.of_kind("started"):
            detail = f"{pause} while the frameworks were being imported"
            return Failure(detail, hit_time_limit=pause.is_at_deadline or pause.may_be_slow)
        # Each rank also dumps its stack to its log.
        self.signal_ranks(signal.SIGUSR1)
        first, second = self._query_ranks(), self._query_ranks()
        if first is None or second is None or pause.is_normal:
            return stalls.still_running(outcome, self._alive, pause)
        return stalls.explain(outcome, self._alive, pause, first, first | second)

    def _query_ranks(self) -> dict[int, Event] | None:
        """Return the status of each rank that answers, or None if the run is still progressing."""
        self.signal_ranks(stalls.STATUS_SIGNAL)
        statuses, is_progressing, until = {}, False, time.monotonic() + _STATUS_WAIT_S
        while event := self._receive(until):
            if event["kind"] == "rank-status" and event["rank"] in self._alive:
                statuses[event["rank"]] = event
            elif event["kind"] == "exit":
                self._alive.discard(event["rank"])
            else:
                is_progressing = True
        return None if is_progressing else statuses

    def _end_run(self) -> None:
        if self.coordinator:
            self.coordinator.broadcast("stop")
        self.workers.end_ranks()
        self._unread.clear()
