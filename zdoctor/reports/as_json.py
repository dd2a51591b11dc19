"""The JSON reports. Their schemas are in the repository's reports/ folder."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Any

from zdoctor.model.effective import Effective
from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Known, Location, Value

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult

SCHEMA = 1


def document(**content: Any) -> str:
    return json.dumps({"schema": SCHEMA, **content}, indent=2, allow_nan=False) + "\n"


def render_check(result: CheckResult) -> str:
    return document(
        files=[{"path": path, "kind": kind} for path, kind in result.files.items()],
        findings=[_finding(finding) for finding in result.findings],
        **_gaps(result),
        understood=[_located(each._asdict()) for each in result.understood],
        versions={name: release._asdict() for name, release in result.releases.items()},
        silenced=[_finding(finding) for finding in result.silenced],
        **({} if result.effective is None else {"effective": [*map(_job, result.effective)]}),
        **({} if result.fixed is None else _fixes(result)),
    )


def _fixes(result: CheckResult) -> dict[str, Any]:
    held = result.not_fixed or ()
    return {
        "fixed": [_finding(finding) for finding in result.fixed or ()],
        "not_fixed": [{"rule": rule, **at._asdict(), "reason": why} for rule, at, why in held],
        "diff": result.diff,
    }


def render_probe(result: ProbeResult) -> str:
    from dataclasses import asdict  # Imported late, to keep `check --format json` fast.

    runs = [{"status": run.status, **asdict(run)} for run in result.runs]
    findings = [_finding(finding) for finding in result.findings]
    return document(status=result.status, **{**asdict(result), "runs": runs, "findings": findings})


def render_rehearsal(result: RehearsalResult) -> str:
    def with_ranks(findings: list[Finding]) -> list[dict[str, Any]]:
        return [{**_finding(each), "ranks": each.ranks} for each in findings]

    return document(
        status=result.status,
        entry=result.entry,
        device=result.device,
        world_size=result.world_size,
        real_world_size=result.real_world_size,
        seconds=round(result.seconds, 3),
        losses=_finite(result.losses),
        resumed_losses=_finite(result.resumed_losses),
        phases=[phase._asdict() for phase in result.phases],
        findings=with_ranks(result.findings),
        silenced=with_ranks(result.check.silenced),
        obstacles=[_located(each._asdict()) for each in result.obstacles],
        changes=[_located(each._asdict()) for each in result.changes],
        not_checked=result.not_checked,
        **_gaps(result.check),
        kept=result.kept,
    )


def render_estimate(result: EstimateResult) -> str:
    gpu, host = result.gpu, result.host
    suggestions = [
        {**each._asdict(), "changes": [_located(change._asdict()) for change in each.changes]}
        for each in result.suggestions
    ]
    return document(
        verdict=result.verdict,
        reasons=result.reasons,
        model=result.model,
        parameters=result.parameters,
        trainable_parameters=result.trainable_parameters,
        settings=result.settings,
        gpu={**gpu._asdict(), "phases": [phase._asdict() for phase in gpu.phases]},
        host={**host._asdict(), "phases": [phase._asdict() for phase in host.phases]},
        checkpoint=result.checkpoint._asdict(),
        # A script that reads only `assumptions` still learns of what is left out.
        assumptions=[*result.assumptions, *map(str, result.not_modelled)],
        not_modelled=[each._asdict() for each in result.not_modelled],
        suggestions=suggestions,
    )


def _finite(losses: list[float]) -> list[float | None]:
    return [loss if math.isfinite(loss) else None for loss in losses]


def _located(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace the field `at` with its path, line and column."""
    at = fields.pop("at")
    return {**fields, **_location(at)}


def _gaps(result: CheckResult) -> dict[str, Any]:
    return {
        "undecided": [each._asdict() for each in result.undecided],
        "unchecked": [each._asdict() for each in result.unchecked],
    }


def _finding(finding: Finding) -> dict[str, Any]:
    autofix = finding.autofix
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.message,
        "fix": finding.fix,
        **finding.at._asdict(),
        "since": finding.since,
        "related": [{**each.at._asdict(), "message": each.message} for each in finding.related],
        "autofix": autofix and {"description": autofix.description, "safe": autofix.is_safe},
    }


def _job(job: Effective) -> dict[str, Any]:
    settings = {name: _setting(value) for name, value in job.values.items()}
    return {"framework": job.framework, **_location(job.at), "settings": settings}


def _setting(value: Value[object]) -> dict[str, Any]:
    if not isinstance(value, Known):
        return {
            "value": None,
            **_location(None),
            "overrode": [],
            "needs": getattr(value, "needs", ""),
        }
    lost = [{"value": _plain(each.value), **_location(each.at)} for each in value.lost]
    return {"value": _plain(value.value), **_location(value.at), "overrode": lost, "needs": None}


def _location(at: Location | None) -> dict[str, Any]:
    return at._asdict() if at else dict.fromkeys(Location._fields)


def _plain(value: object) -> object:
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else str(value)
