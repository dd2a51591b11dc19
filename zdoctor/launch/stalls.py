"""Distinguish a stalled rank from the ranks that are waiting for it.

A waiting rank has entered a collective that the stalled rank has not. So the supervisor signals
every rank, and a thread in each one reports how many collectives it has entered.
"""

from __future__ import annotations

import contextlib
import itertools
import signal
import sys
import threading
import traceback
from collections.abc import Collection
from typing import NamedTuple

import psutil

from zdoctor.launch.events import Event, emit
from zdoctor.launch.outcome import Failure, Outcome

STATUS_SIGNAL = signal.SIGUSR2
_FRAMES = 4
_COMMAND_LENGTH = 100
_COLLECTIVE_PATHS = ("/torch/distributed/", "/zdoctor/instrument/world.py")


def start_status_thread() -> None:
    """Start the thread that responds to `STATUS_SIGNAL` with a "rank-status" event.

    Call this before the rank starts other threads, so that they inherit the blocked signal.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [STATUS_SIGNAL])
    threading.Thread(target=_report_status, args=[threading.get_ident()], daemon=True).start()


def _report_status(main_thread: int) -> None:
    while signal.sigwait([STATUS_SIGNAL]):
        stack = traceback.extract_stack(sys._current_frames()[main_thread])
        emit(
            "rank-status",
            collectives=_collectives_entered(),
            is_waiting=any(path in stack[-1].filename for path in _COLLECTIVE_PATHS),
            message=format_top_frames(stack) + _subprocess(stack),
        )


def _subprocess(stack: traceback.StackSummary) -> str:
    """Name the program that the rank waits for, if it is in a call of `subprocess`."""
    if any(frame.filename.endswith("/subprocess.py") for frame in stack):
        with contextlib.suppress(psutil.Error, IndexError):
            command = " ".join(psutil.Process().children(recursive=True)[-1].cmdline())
            return f", waiting for the command `{command[:_COMMAND_LENGTH]}`"
    return ""


def format_top_frames(stack: traceback.StackSummary) -> str:
    """Format the innermost frames of `stack` on one line, innermost first."""
    callers = (
        e for e in stack[::-1] if not e.filename.endswith(("/subprocess.py", "/selectors.py"))
    )
    frames = itertools.islice(callers, _FRAMES)
    return " < ".join(f"{f.name} ({f.filename.rpartition('/')[2]}:{f.lineno})" for f in frames)


def _collectives_entered() -> int | None:
    """Return the total over all process groups, or None if torch cannot provide it."""
    try:
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (KeyError, AttributeError, RuntimeError):
        return None


def stalled_ranks(alive: Collection[int], statuses: dict[int, Event]) -> list[int]:
    """Return the ranks that appear stalled, or an empty list if all ranks look alike."""
    # A rank that is stopped or holds the GIL cannot respond. A rank that is only waiting can.
    suspects = [rank for rank in alive if rank not in statuses]
    counts = {rank: status["collectives"] for rank, status in statuses.items()}
    if not suspects:
        suspects = list(alive)
        if None not in counts.values():
            fewest = min(counts.values(), default=0)
            suspects = [rank for rank in alive if counts[rank] == fewest]
        suspects = [rank for rank in suspects if not statuses[rank]["is_waiting"]] or suspects
    return sorted(suspects) if len(suspects) < len(alive) or len(alive) == 1 else []


class Pause(NamedTuple):
    """The time without events at which a run was given up."""

    seconds: float
    is_at_deadline: bool
    # Whether healthy runs pause as long.
    is_normal: bool
    # Whether it is shorter than a slow start or first step may take, given more time.
    may_be_slow: bool

    def __str__(self) -> str:
        """`api/ranks.py` edits this text, and scripts/write_compatibility.py searches it."""
        if self.is_at_deadline:
            return "the time limit passed"
        return f"no progress for {self.seconds:.0f} s"


def still_running(outcome: Outcome, alive: Collection[int], pause: Pause) -> Failure:
    detail = _unattributed(outcome, alive, pause, "the ranks were still running")
    return Failure(detail, hit_time_limit=pause.is_at_deadline or pause.may_be_slow)


def explain(
    outcome: Outcome,
    alive: Collection[int],
    pause: Pause,
    earlier: dict[int, Event],
    statuses: dict[int, Event],
) -> Failure:
    """Describe a pause from the ranks' statuses at two times, and name any rank that stalled."""
    stalled = stalled_ranks(alive, statuses)
    if pause.may_be_slow:
        asked = earlier.keys() & statuses.keys() & {*(stalled or alive)}
        is_busy = any(earlier[rank]["message"] != statuses[rank]["message"] for rank in asked)
        are_alike = len(stalled) in (0, len(alive))
        if is_busy or (are_alike and not any(each["is_waiting"] for each in statuses.values())):
            return still_running(outcome, alive, pause)
    if not stalled:
        return Failure(_unattributed(outcome, alive, pause, "no stalled rank could be identified"))
    rank = stalled[0]
    location = "and does not answer: it is stopped, or in a call that holds the GIL"
    if rank in statuses:
        location = f"in {statuses[rank]['message']}"
    where = f"{pause} during {_phases(outcome, stalled)}"
    detail = f"{where}; rank {rank} stalled {location} (log: {outcome.logs[rank]})"
    return Failure(detail, tuple(stalled))


def _unattributed(outcome: Outcome, alive: Collection[int], pause: Pause, state: str) -> str:
    logs = str(outcome.logs[0]).removesuffix("0.log") + "*.log"
    return f"{pause} during {_phases(outcome, alive)}; {state}, and each rank's stack is in {logs}"


def _phases(outcome: Outcome, ranks: Collection[int]) -> str:
    last = outcome.last_phases()
    return " and ".join(dict.fromkeys(last[rank] for rank in sorted(ranks)))
