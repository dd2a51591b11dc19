"""The result of a probe: its runs, and the checks on each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from zdoctor.model.environment import Fact
from zdoctor.model.findings import Finding

# "skipped" means that a check does not apply, and "unknown" that it could not be run.
Status = Literal["pass", "fail", "skipped", "unknown"]
_MAX_LISTED = 8


def overall(statuses: Iterable[Status]) -> Status:
    seen = set(statuses)
    worst_first: tuple[Status, ...] = ("fail", "unknown", "pass")
    return next((status for status in worst_first if status in seen), "skipped")


def named_ranks(ranks: Sequence[int]) -> str:
    listed = [*map(str, ranks)]
    if len(ranks) > _MAX_LISTED:
        runs = itertools.groupby(enumerate(ranks), lambda each: each[1] - each[0])
        spans = ([rank for _, rank in run] for _, run in runs)
        listed = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in spans]
    return f"rank{'s' * (len(ranks) > 1)} {shortened(listed)}"


def named_hosts(hosts: Sequence[str]) -> str:
    return shortened([*dict.fromkeys(hosts)])


def shortened(names: Sequence[str], most: int = _MAX_LISTED) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


@dataclass(frozen=True)
class ProbeCheck:
    name: str
    status: Status
    detail: str
    ranks: tuple[int, ...] = ()
    # The largest difference, for a check that compares numbers.
    gap: float | None = None
    # The rules of `zdoctor check` that describe this failure.
    rules: tuple[str, ...] = ()
    # The hosts of `ranks`, and the UUIDs of their GPUs.
    hosts: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunResult:
    """One strategy at one precision: trained, resumed and checked."""

    strategy: str
    precision: str
    device: str
    world_size: int
    checks: list[ProbeCheck]
    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    resumed_losses: list[float] = field(default_factory=list)
    duration_s: float = 0.0
    # "zdoctor", "lightning" or "transformers".
    trainer: str = "zdoctor"
    # The step of the checkpoint that `resumed_losses` continue from.
    resumed_at: int | None = None

    @property
    def status(self) -> Status:
        return overall(check.status for check in self.checks)


@dataclass(frozen=True)
class ProbeResult:
    """Everything that a probe found. `zdoctor.ProbeReport` adds the methods that print it."""

    runs: list[RunResult]
    hardware: str
    versions: dict[str, str]
    # Limits on what a pass means here.
    notes: list[str]
    log_dir: str
    # Checks that are made once: on the machine, its devices and the links between them.
    checks: list[ProbeCheck] = field(default_factory=list)
    environment: list[Fact] = field(default_factory=list)
    # The peak memory that torch's allocator reserved on any rank's GPU.
    peak_gpu_bytes: int | None = None
    # The setup that was probed, and the rules' findings on it.
    config: str | None = None
    findings: list[Finding] = field(default_factory=list)
    # The nodes that are to blame.
    exclude: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickled report, which may be from a version without `exclude`."""
        vars(self).update({"exclude": [], **state})

    @staticmethod
    def from_dict(data: dict[str, Any]) -> ProbeResult:
        """Rebuild a result from `dataclasses.asdict` sent as JSON. The findings are dropped."""

        def with_checks(holder: dict[str, Any]) -> dict[str, Any]:
            lists: Iterable[dict[str, Any]] = (
                {
                    key: tuple(each) if isinstance(each, list) else each
                    for key, each in check.items()
                }
                for check in holder["checks"]
            )
            return {**holder, "checks": [ProbeCheck(**check) for check in lists]}

        runs = [RunResult(**with_checks(run)) for run in data["runs"]]
        facts = [Fact(**fact) for fact in data["environment"]]
        made = {"runs": runs, "environment": facts, "findings": []}
        return ProbeResult(**{**with_checks(data), **made})

    @property
    def status(self) -> Status:
        status = overall(run.status for run in self.runs)
        status = "unknown" if status == "skipped" else status
        return overall([status, *(check.status for check in self.checks)])
