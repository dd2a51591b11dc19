"""The result of a probe: its runs, and the checks on each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from zdoctor.model.environment import Fact
from zdoctor.model.findings import Finding

# "skipped" means that a check does not apply, and "unknown" that it could not be run.
Status = Literal["pass", "fail", "skipped", "unknown"]


def overall(statuses: Iterable[Status]) -> Status:
    seen = set(statuses)
    worst_first: tuple[Status, ...] = ("fail", "unknown", "pass")
    return next((status for status in worst_first if status in seen), "skipped")


def named_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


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

    @staticmethod
    def from_dict(data: dict[str, Any]) -> ProbeResult:
        """Rebuild a result from `dataclasses.asdict` sent as JSON. The findings are dropped."""

        def with_checks(holder: dict[str, Any]) -> dict[str, Any]:
            lists = (
                {**c, "ranks": (*c["ranks"],), "rules": (*c["rules"],)} for c in holder["checks"]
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
