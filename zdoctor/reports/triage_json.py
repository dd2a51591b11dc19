"""The JSON report of `zdoctor triage`. Its schema is reports/triage.schema.json."""

from __future__ import annotations

from typing import Any

from zdoctor.model.triage import LogFinding, TriageResult
from zdoctor.reports.as_json import document
from zdoctor.reports.triage_text import verdict


def render(triage: TriageResult) -> str:
    return document(
        files=[{"path": triage.path, "kind": "other"}],
        findings=[_finding(finding) for finding in triage.findings],
        undecided=[each._asdict() for each in triage.undecided],
        unchecked=[each._asdict() for each in triage.unchecked],
        follow_on=[each._asdict() for each in triage.follow_on],
        passed_over=[each._asdict() for each in triage.passed_over],
        lines=triage.lines,
        verdict=verdict(triage),
    )


def _finding(finding: LogFinding) -> dict[str, Any]:
    fields = {key: value for key, value in finding._asdict().items() if key != "at"}
    related = [{**each.at._asdict(), "message": each.message} for each in finding.related]
    return {**fields, **finding.at._asdict(), "related": related}
