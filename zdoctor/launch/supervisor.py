"""Runs tasks on sets of ranks, and outlives them. It holds no CUDA context."""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from zdoctor.launch import stalls
from zdoctor.launch.events import FD_VARIABLE, Event
from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.launch.placement import Placement

# After one rank fails, the time that the others get to say how they fared.
_GRACE_S = 1.0
_ANSWER_S = 1.0
# Once steps are coming, a silence counts as a stall when it is this long, and this many steps long.
_STEP_SILENCE_S = 20.0
_STEP_SILENCE_STEPS = 20
_KILL_WAIT_S = 10.0
# The nursery gets our import path, not its working directory, which may hold a user's `torch.py`.
_START = (
    "import sys; sys.path[:] = {path!r}; "
    "from zdoctor.launch.nursery import serve; serve({preload!r})"
)


class _NurseryGone(Exception):
    pass


class Supervisor:
    """A context manager: no rank is alive once it has been left.

    `deadline` is a `time.monotonic()` value that bounds every run. `silence_s` bounds the time
    between two events of a run. With a `placement`, it starts only that one rank of each run.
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
    ) -> None:
        self._placement = placement
        self.log_dir = log_dir.absolute()
        self._environment = {**os.environ, **(environment or {})}
        self._preload = list(preload)
        self._deadline = deadline
        self.silence_s = silence_s
        self._nursery: subprocess.Popen[bytes] | None = None
        self._pipe = -1
        self._unread = b""

    def __enter__(self) -> Supervisor:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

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
        outcome = Outcome([self.log_dir / f"{name}.rank{rank}.log" for rank in range(world_size)])
        logs = [str(log) for log in outcome.logs]
        ranks = [self._placement.rank] if self._placement else [*range(world_size)]
        request = {"task": task, "arguments": arguments, "world_size": world_size, "logs": logs}
        request.update(
            ranks=ranks, environment=self._placement.variables if self._placement else {}
        )
        try:
            self._send(request)
            self._watch(outcome, len(ranks), on_event)
        except (_NurseryGone, BrokenPipeError):
            log = self.log_dir / "imports.log"
            outcome.failure = Failure(f"the process that starts the ranks died (log: {log})")
            self._stop()
        return outcome

    def signal_ranks(self, number: int) -> None:
        for process in self._descendants() if self._nursery else ():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _send(self, request: Mapping[str, Any]) -> None:
        if self._nursery is None:
            self._pipe, write_end = os.pipe()
            code = _START.format(path=[str(entry) for entry in sys.path], preload=self._preload)
            with open(self.log_dir / "imports.log", "ab") as log:
                self._nursery = subprocess.Popen(
                    [sys.executable, "-u", "-c", code],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env={**self._environment, FD_VARIABLE: str(write_end)},
                    pass_fds=[write_end],
                    # Ctrl-C must reach the supervisor alone, which then stops the rest in order.
                    start_new_session=True,
                )
            os.close(write_end)
        assert self._nursery.stdin is not None
        self._nursery.stdin.write(json.dumps(request).encode() + b"\n")
        self._nursery.stdin.flush()

    def _watch(self, outcome: Outcome, alive: int, on_event: Callable[[Event], None]) -> None:
        grace_ends = math.inf
        patience_s, slowest_s = self.silence_s, 0.0
        while alive:
            since = time.monotonic()
            event = self._receive(min(self._deadline, grace_ends, since + patience_s))
            if event is None:
                break
            patience_s = self.silence_s
            if event["kind"] == "step" and patience_s < math.inf:
                slowest_s = max(slowest_s, event["duration_s"])
                patience_s = min(patience_s, max(_STEP_SILENCE_S, _STEP_SILENCE_STEPS * slowest_s))
            outcome.events.append(event)
            on_event(event)
            alive -= event["kind"] == "exit"
            if event["kind"] in ("error", "exit") and outcome.blame():
                grace_ends = min(grace_ends, time.monotonic() + _GRACE_S)
        outcome.failure = outcome.blame()
        if alive:
            outcome.failure = outcome.failure or self._explain_stall(outcome, patience_s)
            # A new nursery serves the next run, so that no event of this one can reach it.
            self._stop()

    def _receive(self, until: float) -> Event | None:
        while b"\n" not in self._unread:
            wait_s = until - time.monotonic()
            if wait_s <= 0:
                return None
            if select.select([self._pipe], [], [], min(wait_s, 60))[0]:
                chunk = os.read(self._pipe, 1 << 16)
                if not chunk:
                    raise _NurseryGone
                self._unread += chunk
        line, self._unread = self._unread.split(b"\n", 1)
        event: Event = json.loads(line)
        return event

    def _explain_stall(self, outcome: Outcome, patience_s: float) -> Failure:
        why = "the time limit passed" if self.out_of_time else f"silent for {patience_s:.0f} s"
        if not outcome.of_kind("started"):
            return Failure(f"{why} while the frameworks were being imported")
        ours = [self._placement.rank] if self._placement else range(len(outcome.logs))
        alive = set(ours) - {event["rank"] for event in outcome.of_kind("exit")}
        answers, is_moving = self._question(alive)
        stalled = [] if is_moving else stalls.stalled_ranks(alive, answers)
        phases = " and ".join(dict.fromkeys(outcome.last_phase(rank) for rank in stalled or alive))
        if not stalled:
            logs = str(outcome.logs[0]).removesuffix("0.log") + "*.log"
            state = "the ranks were still at work" if is_moving else "no one rank stands out"
            return Failure(f"{why} during {phases}; {state}, and each one's stack is in {logs}")
        rank = stalled[0]
        place = "and does not answer: it is stopped, or in a call that holds the GIL"
        if rank in answers:
            place = f"in {answers[rank]['message']}"
        detail = f"{why} during {phases}; rank {rank} stalled {place} (log: {outcome.logs[rank]})"
        return Failure(detail, tuple(stalled))

    def _question(self, alive: set[int]) -> tuple[dict[int, Event], bool]:
        """Where each rank is, and whether they turned out to be making steps after all."""
        self.signal_ranks(signal.SIGUSR1)
        self.signal_ranks(stalls.QUESTION)
        answers, is_moving, until = {}, False, time.monotonic() + _ANSWER_S
        while event := self._receive(until):
            if event["kind"] == "whereabouts" and event["rank"] in alive:
                answers[event["rank"]] = event
            else:
                is_moving = True
        return answers, is_moving

    def _descendants(self) -> list[psutil.Process]:
        assert self._nursery is not None
        try:
            return psutil.Process(self._nursery.pid).children(recursive=True)
        except psutil.Error:
            return []

    def _stop(self) -> None:
        if self._nursery is None:
            return
        # Ranks go first, while the nursery is there to reap them.
        ranks = self._descendants()
        for process in ranks:
            with contextlib.suppress(psutil.Error):
                process.kill()
        give_up = time.monotonic() + _KILL_WAIT_S
        while any(map(_is_running, ranks)) and time.monotonic() < give_up:
            time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._nursery.pid, signal.SIGKILL)
        self._nursery.communicate()
        os.close(self._pipe)
        self._nursery, self._unread = None, b""


def _is_running(process: psutil.Process) -> bool:
    try:
        # An orphan may stay a zombie for good in a container; the nursery's children do not.
        return process.status() != psutil.STATUS_ZOMBIE or process.ppid() != 1
    except psutil.Error:
        return False
