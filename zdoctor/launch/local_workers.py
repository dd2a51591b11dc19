"""The supervisor's interface to this machine's fork server and the ranks that it forks."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from zdoctor.launch.events import FD_VARIABLE, Event, JsonLinesDecoder, wait_readable

_KILL_WAIT_S = 10.0
# The fork server uses this process's import path. `python -c` would add the working directory,
# which may contain a user's `torch.py`.
_SERVER_CODE = (
    "import sys; sys.path[:] = {path!r}; from zdoctor.launch.forkserver import serve; serve()"
)


class ForkServerDied(Exception):
    """The fork server exited unexpectedly."""


class LocalWorkers:
    """Starts the fork server, sends it requests, and reads the events of its ranks.

    While `is_running`, the object can be passed to `select`. A request after `stop` starts a new
    fork server.
    """

    def __init__(self, log: Path, environment: Mapping[str, str], preload: Sequence[str]) -> None:
        self.log, self.preload = log, list(preload)
        self._environment = {**os.environ, **environment}
        self._forkserver: subprocess.Popen[bytes] | None = None
        self._pipe, self._lines = -1, JsonLinesDecoder()
        # The ranks that were asked for and have not exited, and whether they have been forked.
        self.ranks: set[int] = set()
        self._has_forked = False

    @property
    def is_running(self) -> bool:
        return self._forkserver is not None

    def fileno(self) -> int:
        return self._pipe

    def start(self) -> None:
        """Start the fork server if it is not running, without waiting for its imports."""
        if self._forkserver:
            return
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self._pipe, write_end = os.pipe()
        code = _SERVER_CODE.format(path=[os.path.abspath(entry) for entry in sys.path])
        with open(self.log, "ab") as log:
            self._forkserver = subprocess.Popen(
                [sys.executable, "-u", "-c", code, *self.preload],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**self._environment, FD_VARIABLE: str(write_end)},
                pass_fds=[write_end],
                # Ctrl-C must reach only the supervisor, which then shuts the rest down in order.
                start_new_session=True,
            )
        os.close(write_end)

    def send(self, request: Mapping[str, Any]) -> None:
        self.start()
        assert self._forkserver and self._forkserver.stdin
        self.ranks, self._has_forked = {rank for rank, *_ in request["ranks"]}, False
        try:
            self._forkserver.stdin.write(json.dumps(request).encode() + b"\n")
            self._forkserver.stdin.flush()
        except BrokenPipeError as error:
            raise ForkServerDied from error

    def read(self) -> list[Event]:
        if not (chunk := os.read(self._pipe, 1 << 16)):
            raise ForkServerDied
        events = self._lines.add(chunk)
        self._has_forked |= any(event["kind"] == "started" for event in events)
        self.ranks -= {event["rank"] for event in events if event["kind"] == "exit"}
        return events

    def signal(self, number: int) -> list[psutil.Process]:
        """Send signal `number` to the ranks, and return the processes that it went to.

        Only SIGKILL also goes to their subprocesses, which the ranks still need after any other.
        """
        descendants, is_kill = [], number == signal.SIGKILL
        with contextlib.suppress(psutil.Error):
            if self._forkserver:
                descendants = psutil.Process(self._forkserver.pid).children(is_kill)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return descendants

    def end_ranks(self) -> None:
        """Kill the ranks and discard their events. Keep the fork server if it still answers."""
        if self.ranks and self._has_forked:
            self.signal(signal.SIGKILL)
            deadline = time.monotonic() + _KILL_WAIT_S
            with contextlib.suppress(ForkServerDied):
                while self.ranks and wait_readable([self], max(deadline - time.monotonic(), 0)):
                    self.read()
        if self.ranks:
            self.stop()

    def stop(self) -> None:
        """Kill the ranks and the fork server, and wait for them to exit."""
        if self._forkserver is None:
            return
        # Kill the ranks first, while the fork server can still reap them.
        ranks = self.signal(signal.SIGKILL)
        deadline = time.monotonic() + _KILL_WAIT_S
        while any(map(_is_running, ranks)) and time.monotonic() < deadline:
            time.sleep(0.01)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._forkserver.pid, signal.SIGKILL)
        self._forkserver.communicate()
        os.close(self._pipe)
        self._forkserver, self._lines, self.ranks = None, JsonLinesDecoder(), set()


def _is_running(process: psutil.Process) -> bool:
    try:
        # In a container, an orphan may stay a zombie forever, so it counts as exited. Any other
        # zombie is about to be reaped by its parent.
        return process.status() != psutil.STATUS_ZOMBIE or process.ppid() != 1
    except psutil.Error:
        return False
