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

from zdoctor.launch.events import FD_VARIABLE, Event
from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.launch.placement import Placement

# After one rank fails, the time that the others get to say how they fared.
_GRACE_S = 1.0
_STACK_DUMP_S = 0.3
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
        self._silence_s = silence_s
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
        while alive:
            event = self._receive(
                min(self._deadline, grace_ends, time.monotonic() + self._silence_s)
            )
            if event is None:
                break
            outcome.events.append(event)
            on_event(event)
            alive -= event["kind"] == "exit"
            if event["kind"] in ("error", "exit") and outcome.blame():
                grace_ends = min(grace_ends, time.monotonic() + _GRACE_S)
        outcome.failure = outcome.blame()
        if alive:
            outcome.failure = outcome.failure or self._explain_stall(outcome)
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

    def _explain_stall(self, outcome: Outcome) -> Failure:
        why = "the time limit passed" if self.out_of_time else f"silent for {self._silence_s:g} s"
        if not outcome.of_kind("started"):
            return Failure(f"{why} while the frameworks were being imported")
        self.signal_ranks(signal.SIGUSR1)
        time.sleep(_STACK_DUMP_S)
        phases = dict.fromkeys(outcome.last_phase(rank) for rank in range(len(outcome.logs)))
        logs = str(outcome.logs[0]).removesuffix("0.log") + "*.log"
        return Failure(f"{why} during {' and '.join(phases)}; each rank's stack is in {logs}")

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
