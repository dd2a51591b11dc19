"""Findings, and the result of a whole check."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from zdoctor.model.autofix import Applicability, Autofix
from zdoctor.model.effective import Effective
from zdoctor.model.errors import UsageError
from zdoctor.model.setup import Release
from zdoctor.model.values import Location
from zdoctor.model.versions import Affected

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
FAIL_ON = {"error": {"error"}, "warning": {"error", "warning"}, "never": set()}


class Related(NamedTuple):
    """Another location that takes part in a finding."""

    at: Location
    message: str


class Finding(NamedTuple):
    """One fault at one location. `fix` is the advice that is shown after "help:"."""

    rule: str
    severity: Severity
    message: str
    fix: str
    at: Location
    related: tuple[Related, ...] = ()
    # The version that broke a setup which worked before, such as "deepspeed 0.19.7".
    since: str | None = None
    # The earlier name of `autofix`. It stays the field's name, since programs use it.
    mend: Autofix | None = None
    # The ranks that a rehearsal saw the fault on.
    ranks: tuple[int, ...] = ()
    # The versions in which the fault occurs, if other versions may be free of it.
    affects: Affected | None = None

    @property
    def autofix(self) -> Autofix | None:
        """The edit that `--fix` would make."""
        return self.mend


class SkippedFix(NamedTuple):
    """A finding whose autofix `--fix` did not apply."""

    rule: str
    at: Location
    reason: str


# The name that reports pickled by earlier versions use.
Unmended = SkippedFix


class Undecided(NamedTuple):
    """A rule that could neither pass nor fail, and the information that would decide it."""

    rule: str
    needs: str


class Unchecked(NamedTuple):
    """A file that was not checked, or not completely."""

    path: str
    reason: str


class Understood(NamedTuple):
    """What a check recognized of one job: its launcher, script, framework and ranks."""

    at: Location
    summary: str


class RulePage(NamedTuple):
    """What `zdoctor explain` shows for a rule."""

    name: str
    severity: Severity
    summary: str
    explanation: str
    evidence: str
    releases: str | None
    # The finding on the rule's broken example, that example as a diff, and how it was verified.
    message: str | None
    fix: str | None
    example: str
    proof: str | None
    fixes: Applicability | None = None


class CheckResult:
    """Everything that a check found. `zdoctor.CheckReport` adds the methods that print it.

    This is a plain class because importing `dataclasses` would slow the `check` command by 4%.
    """

    # The kind of each file that was read, by path.
    files: dict[str, str]
    findings: list[Finding]
    undecided: list[Undecided]
    unchecked: list[Unchecked]
    # The package versions that the rules assumed.
    releases: dict[str, Release]
    rules_applied: int
    # The text of each line that a finding points at, by path and line.
    excerpts: dict[tuple[str, int], str]
    silenced: list[Finding]
    # None without `--effective`.
    effective: list[Effective] | None = None
    # The earlier names of `fixed` and `not_fixed`. They stay, since programs use them.
    mended: list[Finding] | None = None
    unmended: list[SkippedFix] | None = None
    # The fixes as a unified diff, if they were not written.
    diff: str = ""
    # The one-line summary of each rule that has a finding.
    summaries: dict[str, str] | None = None
    # The jobs that were found. `unchecked` has the parts of them that could not be followed.
    understood: Sequence[Understood] = ()

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def _replace(self, **changes: object) -> "CheckResult":
        return CheckResult(**{**vars(self), **changes})

    @property
    def fixed(self) -> list[Finding] | None:
        """The findings that were fixed, at their lines before the fix. None without `--fix`."""
        return self.mended

    @property
    def not_fixed(self) -> list[SkippedFix] | None:
        """The fixes that were skipped, each with the reason. None without `--fix`."""
        return self.unmended

    def fails(self, fail_on: str = "error") -> bool:
        require_fail_on(fail_on)
        return any(finding.severity in FAIL_ON[fail_on] for finding in self.findings)


def require_fail_on(fail_on: str) -> None:
    if fail_on not in FAIL_ON:
        raise UsageError(f"fail_on must be one of {', '.join(FAIL_ON)}.")
