"""The text report of `zdoctor probe`: a table row with a small loss curve for each run."""

from __future__ import annotations

import shlex

from tabulate import tabulate

from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult, overall
from zdoctor.reports import curves
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import (
    counted,
    page,
    paragraph,
    printable,
    section,
    status_word,
    titled,
)

_STEPS_PER_BAR = 3
# The first four checks get a column each, and the rest share one.
_COLUMNS = 4
_HEADINGS = {"loss-falls": "learns", "checkpoint-round-trip": "resumes"}
_OUTCOMES = {"fail": "failed", "unknown": "could not be checked", "skipped": "skipped"}


def table(result: ProbeResult, paint: Paint = plain) -> tuple[list[str], list[list[str]]]:
    """Return the table's headings and rows."""
    names = [_HEADINGS.get(check.name, check.name) for check in result.runs[0].checks[:_COLUMNS]]
    rows = []
    for run in result.runs:
        cells = [_cell(check, paint) for check in run.checks[:_COLUMNS]]
        others = status_word(overall(check.status for check in run.checks[_COLUMNS:]), paint)
        rows.append([run.strategy, run.precision, *cells, others, _curve(run)])
    return ["strategy", "precision", *names, "others", "loss"], rows


def hardware(result: ProbeResult) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    return "; ".join(filter(None, (result.hardware, versions)))


def render(result: ProbeResult, paint: Paint = plain) -> str:
    headings, rows = table(result, paint)
    return page(
        [
            [printable(hardware(result))],
            [tabulate(rows, headings, disable_numparse=True)],
            [line for check in result.checks for line in _check(check, paint)],
            *(_problems(run, paint) for run in result.runs),
            [line for note in result.notes for line in paragraph(note, indent="")],
            [verdict(result, paint), printable(f"Logs: {result.log_dir}")],
            [printable(line) for line in exclusion(result)],
        ]
    )


def exclusion(result: ProbeResult) -> list[str]:
    """Return a sentence, and the flag for sbatch and srun that leaves out the nodes to blame."""
    if not result.exclude:
        return []
    nodes = "this node" if len(result.exclude) == 1 else "these nodes"
    return [f"To run without {nodes}:", shlex.quote(f"--exclude={','.join(result.exclude)}")]


def _check(check: ProbeCheck, paint: Paint) -> list[str]:
    title = f"{check.name}: {status_word(check.status, plain)},"
    return titled(title, check.detail, check.status, paint, indent="", hanging=2)


def _cell(check: ProbeCheck, paint: Paint) -> str:
    status = status_word(check.status, paint)
    if check.gap is None:
        return status
    return f"{status} {check.gap:.0e}" if check.gap else f"{status} exact"


def _curve(run: RunResult) -> str:
    if not run.losses:
        return ""
    # The scale includes the reference curve, so that a flat loss looks flat.
    means = curves.means(run.losses, _STEPS_PER_BAR)
    bars = curves.bars(means, curves.means(run.reference_losses, _STEPS_PER_BAR))
    return f"{run.losses[0]:.2f} {bars} {run.losses[-1]:.2f}"


def _problems(run: RunResult, paint: Paint) -> list[str]:
    names_by_detail: dict[str, list[str]] = {}
    for check in run.checks:
        if check.status not in ("pass", "skipped") or run.status == "skipped":
            names_by_detail.setdefault(check.detail, []).append(check.name)
    lines = []
    for detail, names in names_by_detail.items():
        label = "not run" if len(names) == len(run.checks) else ", ".join(names)
        lines += paragraph(f"{label}: {detail}", hanging=2)
    return section(f"{run.strategy} {run.precision}: {run.status}", lines, paint, run.status)


def verdict(result: ProbeResult, paint: Paint = plain) -> str:
    """Return the last line: the status, what went wrong outside the runs, and the runs' counts."""
    statuses = [run.status for run in result.runs]
    counts = [f"{statuses.count('pass')} of {counted(len(statuses), 'run')} passed"]
    counts += [f"{statuses.count(s)} {words}" for s, words in _OUTCOMES.items() if s in statuses]
    problems = [_problem(check) for check in result.checks if check.status in ("fail", "unknown")]
    status = paint(result.status, result.status.upper())
    return f"{status}: {'; '.join([*problems, ', '.join(counts)])}."


def _problem(check: ProbeCheck) -> str:
    if check.name == "rules":
        return "zdoctor check finds errors in the setup"
    return f'the "{check.name}" check {"failed" if check.status == "fail" else "could not be made"}'
