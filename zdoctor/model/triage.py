"""The result of `zdoctor triage`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from zdoctor.model.findings import CheckResult, Finding, Related, Severity, Unchecked, Undecided
from zdoctor.model.values import Location


class LogFinding(NamedTuple):
    """A finding as in `zdoctor check`, located in the log."""

    rule: str
    severity: Severity
    message: str
    fix: str
    at: Location
    related: tuple[Related, ...] = ()
    since: str | None = None
    # The error as the log printed it.
    error: str = ""
    # The rank to blame, where the log shows it, and all the ranks with this error.
    rank: int | None = None
    ranks: tuple[int, ...] = ()
    local_rank: int | None = None
    host: str | None = None
    # The rules whose faults end in this error. `rule` is one of them if the log shows which.
    rules: tuple[str, ...] = ()
    # The line of the job's files at which `check` found the fault that leads to this error.
    cause: Location | None = None

    def as_finding(self) -> Finding:
        return Finding(
            self.rule, self.severity, self.message, self.fix, self.at, self.related, self.since
        )


class Mention(NamedTuple):
    """A group of identical errors other than the finding, at the line of the first."""

    line: int
    error: str
    times: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class TriageResult:
    """Everything that a log showed. The first real error, if any, is the first finding."""

    path: str
    lines: int
    findings: list[LogFinding]
    # Errors that the first one caused, or that came after it.
    follow_on: list[Mention]
    # Errors that the job recovered from.
    passed_over: list[Mention]
    undecided: list[Undecided]
    unchecked: list[Unchecked]
    rules_applied: int
    # The kind of each of the job's files that was checked, by path. None if none were given.
    job_files: dict[str, str] | None = None
    # The errors and warnings of `check` in those files that do not explain a finding.
    other_faults: tuple[Finding, ...] = ()

    @property
    def files(self) -> dict[str, str]:
        """The kind of each file that was read, by path, starting with the log."""
        return {self.path: "other", **(self.job_files or {})}


def as_check_result(triage: TriageResult) -> CheckResult:
    """Convert a triage result for the formats that it shares with `check`."""
    return CheckResult(
        files=triage.files,
        findings=[each.as_finding() for each in triage.findings],
        undecided=triage.undecided,
        unchecked=triage.unchecked,
        releases={},
        rules_applied=triage.rules_applied,
        silenced=[],
        excerpts={(triage.path, each.at.line): each.error for each in triage.findings},
    )
