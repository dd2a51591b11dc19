"""Flattens a check's or a probe's result into the lists that the CI formats share."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from zdoctor.model.findings import CheckResult, Finding
from zdoctor.model.values import Location
from zdoctor.reports import check_text

if TYPE_CHECKING:
    from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult


class Items(NamedTuple):
    findings: list[Finding]
    # One sentence for each thing that could not be checked.
    not_checked: list[str]
    verdict: str
    # The hardware or package versions that the verdict holds for.
    context: list[str]
    # Limits on what a pass means.
    notes: list[str]


def from_check(result: CheckResult) -> Items:
    verdict, *context = check_text.summary(result)
    return Items(result.findings, _not_checked(result), verdict, context, [])


def _not_checked(result: CheckResult) -> list[str]:
    return [
        *(
            f"Undecided: {', '.join(rules)}. Needed: {need}"
            for need, rules in check_text.rules_by_need(result).items()
        ),
        *(f"Not checked: {path}: {reason}" for path, reason in result.unchecked),
    ]


def from_probe(result: ProbeResult) -> Items:
    """Turn each failed check into a finding at the probed setup, or else at the log folder."""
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
    """Merge the checks that have the same status and detail, and join their names."""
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


def finding_lines(finding: Finding) -> list[str]:
    """Return the message, the related locations and the help text, one line each."""
    related = (f"{each.at}: {each.message}" for each in finding.related)
    return [finding.message, *related, f"help: {finding.fix}"]
