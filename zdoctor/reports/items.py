"""Flattens each command's result into the lists that the CI formats share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from zdoctor.model.findings import CheckResult, Finding, Severity
from zdoctor.model.values import Location
from zdoctor.reports import check_text
from zdoctor.reports.terminal import folded

if TYPE_CHECKING:
    from zdoctor.model.estimate import EstimateResult
    from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
    from zdoctor.model.rehearsal import Obstacle, RehearsalResult


class Items(NamedTuple):
    findings: list[Finding]
    # One sentence for each thing that could not be checked.
    not_checked: list[str]
    verdict: str
    # The hardware or package versions that the verdict holds for.
    context: list[str]
    # Limits on what a pass means.
    notes: list[str]
    # What kept a rehearsal from running the job to its end.
    obstacles: Sequence[Obstacle] = ()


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
        *(f"Understood: {job}" for job in check_text.understood(result)),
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
    notes += filter(None, [" ".join(probe_text.exclusion(result))])
    return Items(
        findings, unknown, probe_text.verdict(result), [probe_text.hardware(result)], notes
    )


def from_rehearsal(result: RehearsalResult) -> Items:
    """Put every text on one line, which an exception's message may not be."""
    from zdoctor.reports import rehearsal_text

    gaps = [
        f"the {name} phase was not reached" + f": {folded(why)}" * bool(why)
        for name, status, why in result.phases
        if status == "unknown"
    ]
    gaps += rehearsal_text.not_checked(result)
    changes = (f"{rehearsal_text.CHANGES}: {each}" for each in rehearsal_text.changes(result))
    failed = (
        f"The {name} phase failed" + f": {folded(why)}" * bool(why)
        for name, status, why in result.phases
        if status == "fail"
    )
    return Items(
        [*map(_on_one_line, result.findings)],
        [f"{rehearsal_text.NOT_CHECKED}: {gap}" for gap in gaps],
        rehearsal_text.verdict(result),
        [f"Rehearsed: {result.entry}"],
        [*failed, *changes, *rehearsal_text.kept(result)],
        result.obstacles,
    )


def from_estimate(result: EstimateResult) -> Items:
    """Turn a job that is too big or tight into a finding at the job, or else at its model."""
    from zdoctor.reports import estimate_text

    findings, verdict = [], estimate_text.verdict(result)
    if result.verdict in ("too-big", "tight"):
        advice = [*map(estimate_text.advice, result.suggestions)]
        fix = advice[0] if advice else "`zdoctor estimate --suggest` lists any changes that fit."
        severity: Severity = "error" if result.verdict == "too-big" else "warning"
        at = result.at or Location(result.model)
        findings = [Finding(f"estimate/{result.verdict}", severity, verdict, fix, at)]
    return Items(
        findings,
        [f"{estimate_text.NOT_MODELLED}: {each}" for each in result.not_modelled],
        verdict,
        estimate_text.context(result),
        [
            *estimate_text.host_and_disk(result),
            *(f"{estimate_text.ASSUMED}: {each}" for each in result.assumptions),
            *(f"Also fits: {estimate_text.advice(each)}" for each in result.suggestions[1:]),
        ],
    )


def _on_one_line(finding: Finding) -> Finding:
    related = (each._replace(message=folded(each.message)) for each in finding.related)
    return finding._replace(
        message=folded(finding.message), fix=folded(finding.fix), related=(*related,)
    )


def obstacle_lines(obstacle: Obstacle) -> list[str]:
    """Return the reason, with its location if it has one, and the help text."""
    where = f" (at {obstacle.at})" if obstacle.at else ""
    reason = f"Could not rehearse: {folded(obstacle.reason)}{where}"
    return [reason, f"help: {folded(obstacle.help)}"] if obstacle.help else [reason]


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
    """Return the message, the ranks, the related locations and the help text, one line each."""
    related = (f"{each.at}: {each.message}" for each in finding.related)
    return [finding.message, *rank_lines(finding), *related, f"help: {finding.fix}"]


def rank_lines(finding: Finding) -> list[str]:
    return [f"Seen{check_text.on_ranks(finding)}."] if finding.ranks else []
