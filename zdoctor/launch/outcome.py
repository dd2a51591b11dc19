"""The result of a run on a group of ranks, and which rank caused a failure."""

from __future__ import annotations

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from zdoctor.launch.events import Event

# The errors that a rank raises when a peer has died. From another node, they may arrive before the
# peer's own error.
_PEER_ERROR = re.compile("(closed|reset) by peer|remote process exited|Broken pipe")


@dataclass(frozen=True)
class Failure:
    """Why a run did not finish, and the ranks that are responsible."""

    detail: str
    ranks: tuple[int, ...] = ()
    # Whether the time limit passed while the run still looked healthy.
    hit_time_limit: bool = False

    @property
    def status(self) -> Literal["fail", "unknown"]:
        return "unknown" if self.hit_time_limit else "fail"


@dataclass
class Outcome:
    """A run's log files (indexed by rank), its events in order, and its failure if any."""

    logs: list[Path]
    events: list[Event] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def seconds(self) -> float:
        """The time from the first event to the last."""
        return float(self.events[-1]["time"] - self.events[0]["time"]) if self.events else 0.0

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    def last_phases(self) -> defaultdict[int, str]:
        """Return the phase that each rank has reached."""
        phases = {event["rank"]: str(event["name"]) for event in self.of_kind("phase")}
        return defaultdict(lambda: "start-up", phases)

    def first_failure(self) -> Failure | None:
        """Return the original failure, or None if no rank has failed.

        Once one rank dies its peers fail too, so a rank that exited without reporting takes
        priority, followed by an error that is not about a lost peer.

        The `detail` text is parsed by log_analysis/scanner.py and exits.py, probes/causes.py and
        api/ranks.py.
        """
        errors = sorted(self.of_kind("error"), key=lambda e: bool(_PEER_ERROR.search(e["message"])))
        reported = {event["rank"] for event in errors + self.of_kind("done")}
        vanished = [event for event in self.of_kind("exit") if event["rank"] not in reported]
        if vanished:
            rank, what = vanished[0]["rank"], _describe_exit(vanished[0]["code"])
            ranks = {event["rank"] for event in vanished}
        elif errors:
            rank, what = errors[0]["rank"], f"raised {errors[0]['message']}"
            ranks = {event["rank"] for event in errors if event["message"] == errors[0]["message"]}
        else:
            return None
        detail = f"during {self.last_phases()[rank]}, rank {rank} {what} (log: {self.logs[rank]})"
        return Failure(detail, tuple(sorted(ranks)))


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "was lost: the process that started it or its node went down or became unreachable"
    if code >= 0:
        return f"exited early with code {code}"
    hint = ", as happens when the host runs out of memory" if -code == signal.SIGKILL else ""
    return f"died of signal {-code} ({signal.strsignal(-code)}){hint}"
