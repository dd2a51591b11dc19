"""A check or a probe as one flat list, for the formats that CI systems read."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Location
from zdoctor.reports import check_text

if TYPE_CHECKING:
    from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult


class Items(NamedTuple):
    findings: list[Finding]
    # What could not be checked, a sentence each.
    gaps: list[str]
    verdict: str
    # What it ran on or was checked for, and the limits on what a pass means.
    basis: list[str]
    notes: list[str]


def of_check(result: CheckResult) -> Items:
    verdict, *basis = check_text.summary(result)
    return Items(result.findings, _gaps(result), verdict, basis, [])


def _gaps(result: CheckResult) -> list[str]:
    rules_by_need: dict[str, list[str]] = {}
    for rule, needs in result.undecided:
        rules_by_need.setdefault(needs, []).append(rule)
    return [
        *(
            f"Undecided: {', '.join(rules)}. Needed: {need}"
            for need, rules in rules_by_need.items()
        ),
        *(f"Not checked: {path}: {reason}" for path, reason in result.unchecked),
    ]


def of_probe(result: ProbeResult) -> Items:
    """A failed check stands at the setup that was probed, or else at the logs."""
    from zdoctor.reports import probe_text

    at, help_text = Location(result.config or result.log_dir), f"see the logs in {result.log_dir}."
    findings, unknown = list(result.findings), []
    for where, checks in groups(result):
        for names, check in distinct(checks):
            if check.status == "unknown":
                unknown.append(f"Not checked: {where}, {names}: {detail(check)}")
            elif check.status == "fail" and not (check.name == "rules" and result.findings):
                message = f"{where}, {names}: {detail(check)}"
                findings.append(Finding(f"probe/{check.name}", "error", message, help_text, at))
    notes = [*result.notes, f"Logs: {result.log_dir}"]
    return Items(
        findings, unknown, probe_text.verdict(result), [probe_text.hardware(result)], notes
    )


def groups(result: ProbeResult) -> list[tuple[str, list[ProbeCheck]]]:
    return [("the job", result.checks), *((title(run), run.checks) for run in result.runs)]


def distinct(checks: list[ProbeCheck]) -> list[tuple[str, ProbeCheck]]:
    """Checks that ended alike and for one reason count once, under all their names."""
    alike: dict[object, list[ProbeCheck]] = {}
    for check in checks:
        alike.setdefault((check.status, check.detail), []).append(check)
    return [(", ".join(check.name for check in same), same[0]) for same in alike.values()]


def title(run: RunResult) -> str:
    return f"{run.trainer} " * (run.trainer != "zdoctor") + f"{run.strategy} {run.precision}"


def detail(check: ProbeCheck) -> str:
    from zdoctor.model.probe import named_ranks

    blamed = named_ranks(check.ranks) if check.ranks else ""
    return check.detail if blamed in check.detail.lower() else f"{check.detail} ({blamed})"


def told(finding: Finding) -> list[str]:
    """The message, the other places and the fix, a line each."""
    related = (f"{each.at}: {each.message}" for each in finding.related)
    return [finding.message, *related, f"help: {finding.fix}"]
