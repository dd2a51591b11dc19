"""The JSON report of `zdoctor triage`. Its schema is reports/triage.schema.json."""

from __future__ import annotations

from typing import Any

from zdoctor.model.findings import Finding
from zdoctor.model.triage import LogFinding, TriageResult
from zdoctor.reports.as_json import document
from zdoctor.reports.triage_text import verdict


def render(triage: TriageResult) -> str:
    return document(
        files=[{"path": path, "kind": kind} for path, kind in triage.files.items()],
        findings=[_finding(finding) for finding in triage.findings],
        undecided=[each._asdict() for each in triage.undecided],
        unchecked=[each._asdict() for each in triage.unchecked],
        follow_on=[each._asdict() for each in triage.follow_on],
        passed_over=[each._asdict() for each in triage.passed_over],
        other_faults=[_fault(each) for each in triage.other_faults],
        lines=triage.lines,
        verdict=verdict(triage),
    )


def _finding(finding: LogFinding) -> dict[str, Any]:
    fields = {key: value for key, value in finding._asdict().items() if key not in ("at", "cause")}
    related = [{**each.at._asdict(), "message": each.message} for each in finding.related]
    cause = {"cause": finding.cause._asdict()} if finding.cause else {}
    return {**fields, **finding.at._asdict(), "related": related, **cause}


def _fault(fault: Finding) -> dict[str, Any]:
    fields = {key: getattr(fault, key) for key in ("rule", "severity", "message", "fix")}
    return {**fields, **fault.at._asdict()}
