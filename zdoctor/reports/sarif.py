"""SARIF 2.1.0, as GitHub's code scanning and editors read it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from zdoctor import __version__
from zdoctor.model.findings import SEVERITIES, CheckResult, Finding
from zdoctor.model.values import Location
from zdoctor.reports import items
from zdoctor.reports.terminal import printable

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeResult
    from zdoctor.model.rehearsal import RehearsalResult

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LINK = re.compile(r"\[([^][]*)\](?=\()")


def render_check(result: CheckResult) -> str:
    return _log(items.from_check(result), result.summaries or {}, True)


def render_probe(result: ProbeResult) -> str:
    return _log(items.from_probe(result), {}, result.status != "unknown")


def render_rehearsal(result: RehearsalResult) -> str:
    summaries = result.check.summaries or {}
    return _log(items.from_rehearsal(result), summaries, result.status != "unknown")


def render_estimate(result: EstimateResult) -> str:
    return _log(items.from_estimate(result), {}, True)


def _log(found: items.Items, summaries: Mapping[str, str], ran: bool) -> str:
    names = [*dict.fromkeys(finding.rule for finding in found.findings)]
    rules = [_rule(name, summaries.get(name), found.findings) for name in names]
    notices: list[dict[str, Any]] = [
        {
            "level": "error",
            "message": _message(*items.obstacle_lines(obstacle)),
            "locations": [_location(obstacle.at)] if obstacle.at else [],
        }
        for obstacle in found.obstacles
    ]
    notices += [{"level": "warning", "message": _message(gap)} for gap in found.not_checked]
    notes = (found.verdict, *found.context, *found.notes)
    notices += [{"level": "note", "message": _message(note)} for note in notes]
    run = {
        "tool": {"driver": {"name": "zdoctor", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": ran, "toolExecutionNotifications": notices}],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, names.index(finding.rule)) for finding in found.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str, summary: str | None, findings: list[Finding]) -> dict[str, Any]:
    level = min((each.severity for each in findings if each.rule == name), key=SEVERITIES.index)
    rule = {"id": name, "defaultConfiguration": {"level": level}}
    if not summary:
        return {**rule, "shortDescription": _message(name)}
    more = _message(f"{summary} `zdoctor explain {name}` shows the cause and the evidence.")
    return {**rule, "shortDescription": _message(summary), "help": more}


def _result(finding: Finding, rule_index: int) -> dict[str, Any]:
    related = [
        {"id": number, **_location(each.at), "message": _message(each.message or "here")}
        for number, each in enumerate(finding.related, 1)
    ]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message(finding.message, *items.rank_lines(finding), f"help: {finding.fix}"),
        "locations": [_location(finding.at)],
        "relatedLocations": related,
        "properties": {
            "since": finding.since,
            **({"ranks": finding.ranks} if finding.ranks else {}),
        },
    }


def _location(at: Location) -> dict[str, Any]:
    path = Path(at.path)
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    region = {"startLine": at.line, "startColumn": at.column}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": region}}


def _message(*lines: str) -> dict[str, str]:
    """Escape the text, since SARIF reads `{0}` as a placeholder and `[a](b)` as a link."""
    text = "\n".join(map(printable, lines)).replace("{", "{{").replace("}", "}}")
    return {"text": _LINK.sub(r"\\[\1\\]", text)}
