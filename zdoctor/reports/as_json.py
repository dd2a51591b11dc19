"""The JSON reports. Their schemas are in the repository's reports/ folder."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from zdoctor.model.findings import Diagnosis, Finding
from zdoctor.model.runs import ProbeResult

SCHEMA = 1


def document(**content: Any) -> str:
    return json.dumps({"schema": SCHEMA, **content}, indent=2, allow_nan=False) + "\n"


def render_check(diagnosis: Diagnosis) -> str:
    return document(
        files=[{"path": path, "kind": kind} for path, kind in diagnosis.files.items()],
        findings=[_finding(finding) for finding in diagnosis.findings],
        undecided=[each._asdict() for each in diagnosis.undecided],
        unchecked=[each._asdict() for each in diagnosis.unchecked],
        versions={name: release._asdict() for name, release in diagnosis.releases.items()},
    )


def render_probe(result: ProbeResult) -> str:
    runs = [{"status": run.status, **asdict(run)} for run in result.runs]
    return document(status=result.status, **{**asdict(result), "runs": runs})


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.message,
        "fix": finding.fix,
        **finding.at._asdict(),
        "since": finding.since,
        "related": [{**each.at._asdict(), "message": each.message} for each in finding.related],
    }
