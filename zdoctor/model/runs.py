"""What a probe found."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from zdoctor.model.machine import Fact

# "skipped" does not apply; "unknown" could not be run.
Status = Literal["pass", "fail", "skipped", "unknown"]


def overall(statuses: Iterable[Status]) -> Status:
    seen = set(statuses)
    worst_first: tuple[Status, ...] = ("fail", "unknown", "pass")
    return next((status for status in worst_first if status in seen), "skipped")


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    detail: str
    ranks: tuple[int, ...] = ()
    # The largest difference, for a check that compares numbers.
    gap: float | None = None


@dataclass(frozen=True)
class RunResult:
    strategy: str
    precision: str
    device: str
    world_size: int
    checks: list[CheckResult]
    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    resumed_losses: list[float] = field(default_factory=list)
    duration_s: float = 0.0

    @property
    def status(self) -> Status:
        return overall(check.status for check in self.checks)


@dataclass(frozen=True)
class ProbeResult:
    runs: list[RunResult]
    hardware: str
    versions: dict[str, str]
    # Limits on what a pass means here.
    notes: list[str]
    log_dir: str
    # On the machine, its devices and their links.
    checks: list[CheckResult] = field(default_factory=list)
    environment: list[Fact] = field(default_factory=list)

    @property
    def status(self) -> Status:
        status = overall(run.status for run in self.runs)
        status = "unknown" if status == "skipped" else status
        return overall([status, *(check.status for check in self.checks)])
