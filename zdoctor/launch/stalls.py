"""Distinguish a stalled rank from the ranks that are waiting for it.

A waiting rank has entered a collective that the stalled rank has not. So the supervisor signals
every rank, and a thread in each one reports how many collectives it has entered.
"""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Collection

from zdoctor.launch.events import Event, emit

STATUS_SIGNAL = signal.SIGUSR2
_FRAMES = 4
_COLLECTIVE_PATHS = ("/torch/distributed/", "/zdoctor/train/world.py")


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
            message=format_top_frames(stack),
        )


def format_top_frames(stack: traceback.StackSummary) -> str:
    """Format the innermost frames of `stack` on one line, innermost first."""
    frames = stack[::-1][:_FRAMES]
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
            suspects = [rank for rank in alive if counts[rank] == min(counts.values())]
        suspects = [rank for rank in suspects if not statuses[rank]["is_waiting"]] or suspects
    return sorted(suspects) if len(suspects) < len(alive) or len(alive) == 1 else []
