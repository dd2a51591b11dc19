"""Turns a scheduler's signals into a checkpoint, in the command and in each rank."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from zdoctor.launch.supervisor import Supervisor

# SLURM's `--signal` can send any of these some time before a job's limit.
_STOPPING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def forwarded(supervisor: Supervisor, is_training: Callable[[], bool]) -> Iterator[None]:
    """Pass a signal on to the ranks as SIGTERM, so that they save a checkpoint and stop.

    One during set-up, or a second SIGTERM, goes to SIGTERM's own handler and stops everything.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def forward(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            signal.signal(number, previous[signal.SIGTERM])
        if is_training():
            supervisor.signal_ranks(signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    previous = {number: signal.signal(number, forward) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def shield_forks() -> None:
    """Let the processes that this rank forks survive a SIGTERM that is not from their parent.

    A scheduler signals every process of a job, and the rank needs its loader workers until it has
    saved.
    """

    def wait(parent: int) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    def in_child() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait, args=[os.getppid()], daemon=True).start()

    if hasattr(signal, "sigwaitinfo"):
        os.register_at_fork(after_in_child=in_child)
