"""`zdoctor.triage`."""

from __future__ import annotations

import os
from dataclasses import dataclass

from zdoctor.log_analysis import triage as logs
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import FAIL_ON, Unchecked, Undecided
from zdoctor.model.triage import LogFinding, Mention, TriageResult
from zdoctor.reports import formats, triage_json, triage_text
from zdoctor.rules import RULES


@dataclass(frozen=True)
class TriageReport:
    """The fields of a Triage. The first real error, if there is one, is the first finding."""

    path: str
    lines: int
    findings: list[LogFinding]
    follow_on: list[Mention]
    passed_over: list[Mention]
    undecided: list[Undecided]
    unchecked: list[Unchecked]
    rules_applied: int

    def fails(self, fail_on: str = "error") -> bool:
        if fail_on not in FAIL_ON:
            raise UsageError(f"fail_on must be one of {', '.join(FAIL_ON)}.")
        return any(finding.severity in FAIL_ON[fail_on] for finding in self.findings)

    def to_text(self) -> str:
        return self.render("text")

    def to_json(self) -> str:
        return self.render("json")

    def render(self, format: str, fail_on: str = "error") -> str:
        """In any format that `check` has."""
        result = TriageResult(**vars(self))
        if format == "text":
            return triage_text.render(result)
        if format == "json":
            return triage_json.render(result)
        return formats.render_check(result.as_check_result(), format, fail_on)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


def triage(log: str | os.PathLike[str]) -> TriageReport:
    """Read a log, plain or gzipped; "-" is standard input. Raises UsageError if it cannot."""
    summaries = {name: rule.summary for name, rule in RULES.items()}
    return TriageReport(*logs.triage(os.fspath(log), summaries))
