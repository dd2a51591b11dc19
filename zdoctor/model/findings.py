"""What a check found."""

from __future__ import annotations

from typing import Literal, NamedTuple

from zdoctor.model.autofix import Applicability, Autofix
from zdoctor.model.effective import Effective
from zdoctor.model.setup import Release
from zdoctor.model.values import Location

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
FAIL_ON = {"error": {"error"}, "warning": {"error", "warning"}, "never": set()}


class Related(NamedTuple):
    at: Location
    message: str


class Finding(NamedTuple):
    rule: str
    severity: Severity
    message: str
    fix: str
    at: Location
    related: tuple[Related, ...] = ()
    # The release that broke a setup which used to work, such as "deepspeed 0.19.7".
    since: str | None = None
    # The earlier name of `autofix`. It stays the field's name, since programs use it.
    mend: Autofix | None = None

    @property
    def autofix(self) -> Autofix | None:
        """The edit that `--fix` would make."""
        return self.mend


class SkippedFix(NamedTuple):
    """A finding whose fix `--fix` held back."""

    rule: str
    at: Location
    reason: str


# The name that reports pickled by earlier versions use.
Unmended = SkippedFix


class Undecided(NamedTuple):
    rule: str
    needs: str


class Unchecked(NamedTuple):
    path: str
    reason: str


class RulePage(NamedTuple):
    name: str
    severity: Severity
    summary: str
    explanation: str
    evidence: str
    releases: str | None
    # What the rule says of its broken example, that example as a diff, and what shows it true.
    message: str | None
    fix: str | None
    example: str
    proof: str | None
    fixes: Applicability | None = None


class CheckResult(NamedTuple):
    # The kind of each file that was read, by path.
    files: dict[str, str]
    findings: list[Finding]
    undecided: list[Undecided]
    unchecked: list[Unchecked]
    releases: dict[str, Release]
    rules_applied: int
    # The text of each line that a finding points at, by path and line.
    excerpts: dict[tuple[str, int], str]
    silenced: list[Finding]
    # None unless it was asked for.
    effective: list[Effective] | None
    # None unless fixes were asked for. A mended finding is placed where it stood before its fix.
    mended: list[Finding] | None = None
    unmended: list[SkippedFix] | None = None
    # The fixes as a unified diff, if they were not written.
    diff: str = ""
    # What each rule with a finding looks for, in one line.
    summaries: dict[str, str] | None = None

    def fails(self, fail_on: str = "error") -> bool:
        return any(finding.severity in FAIL_ON[fail_on] for finding in self.findings)
