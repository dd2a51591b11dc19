"""A probe's results, for people: a row and a small loss curve for each run."""

from __future__ import annotations

from statistics import fmean

from tabulate import tabulate

from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult, Status, overall
from zdoctor.reports.terminal import counted, page, paragraph, printable

_BARS = "▁▂▃▄▅▆▇█"
_STEPS_PER_BAR = 3
# The further checks share a column.
_COLUMNS = 4
_HEADINGS = {"loss-falls": "falls", "checkpoint-round-trip": "resumes"}


def table(result: ProbeResult) -> tuple[list[str], list[list[str]]]:
    names = [_HEADINGS.get(check.name, check.name) for check in result.runs[0].checks[:_COLUMNS]]
    rows = [
        [run.strategy, run.precision, *map(_cell, run.checks[:_COLUMNS]), _rest(run), _curve(run)]
        for run in result.runs
    ]
    return ["strategy", "precision", *names, "others", "loss"], rows


def hardware(result: ProbeResult) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    return f"{result.hardware}; {versions}"


def render(result: ProbeResult) -> str:
    headings, rows = table(result)
    blocks = [[printable(hardware(result))], [tabulate(rows, headings, disable_numparse=True)]]
    once = (f"{c.name}: {_word(c.status)}, {c.detail}" for c in result.checks)
    blocks.append([line for each in once for line in paragraph(each, indent="", hanging=2)])
    blocks += [_problems(run) for run in result.runs]
    blocks.append([line for note in result.notes for line in paragraph(note, indent="")])
    blocks.append([verdict(result), printable(f"Logs: {result.log_dir}")])
    return page(blocks)


def _word(status: Status) -> str:
    return "FAIL" if status == "fail" else status


def _rest(run: RunResult) -> str:
    return _word(overall(check.status for check in run.checks[_COLUMNS:]))


def _cell(check: ProbeCheck) -> str:
    word = _word(check.status)
    return (
        word if check.gap is None else f"{word} {check.gap:.0e}" if check.gap else f"{word} exact"
    )


def _curve(run: RunResult) -> str:
    if not run.losses:
        return ""
    # Drawn on the reference's scale, so that a flat run looks flat.
    means = _means(run.losses)
    scale = means + _means(run.reference_losses)
    low, span = min(scale), max(max(scale) - min(scale), max(scale) / 10, 1e-9)
    bars = "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
    return f"{run.losses[0]:.2f} {bars} {run.losses[-1]:.2f}"


def _means(losses: list[float]) -> list[float]:
    starts = range(0, len(losses), _STEPS_PER_BAR)
    return [fmean(losses[start : start + _STEPS_PER_BAR]) for start in starts]


def _problems(run: RunResult) -> list[str]:
    names_by_detail: dict[str, list[str]] = {}
    for check in run.checks:
        if check.status not in ("pass", "skipped") or run.status == "skipped":
            names_by_detail.setdefault(check.detail, []).append(check.name)
    lines = []
    for detail, names in names_by_detail.items():
        label = "not run" if len(names) == len(run.checks) else ", ".join(names)
        lines += paragraph(f"{label}: {detail}", hanging=2)
    return [f"{run.strategy} {run.precision}: {run.status}", *lines] if lines else []


def verdict(result: ProbeResult) -> str:
    statuses = [run.status for run in result.runs]
    parts = [f"{statuses.count('pass')} of {counted(len(statuses), 'run')} passed"]
    words = {"fail": "failed", "unknown": "could not be checked", "skipped": "skipped"}
    parts += [f"{statuses.count(s)} {word}" for s, word in words.items() if s in statuses]
    parts += [
        f"the check {c.name} {words[c.status]}"
        for c in result.checks
        if c.status in ("fail", "unknown")
    ]
    return f"{result.status.upper()}: {', '.join(parts)}."
