"""A check's findings, for people."""

from __future__ import annotations

from zdoctor.model.effective import Effective
from zdoctor.model.findings import SEVERITIES, CheckResult, Finding
from zdoctor.model.values import Known, Location
from zdoctor.reports.terminal import counted, page, paragraph, printable

_EXCERPT_WIDTH = 110
_RULES_NAMED = 5
# With no place of their own, these are worked out from the others; any other is a default.
_DERIVED = {"global_batch": "micro batch x accumulation x world size", "world_size": "--gpus"}


def render(result: CheckResult) -> str:
    blocks = [_finding(finding, result) for finding in result.findings]
    blocks += map(effective, result.effective or ())
    blocks += [_undecided(result), _unchecked(result)]
    blocks += [_mended(result), _unmended(result), summary(result)]
    return page(blocks)


def _finding(finding: Finding, result: CheckResult) -> list[str]:
    lines = [printable(f"{finding.at}: {finding.severity}[{finding.rule}]")]
    lines += _excerpt(finding.at, result)
    lines += paragraph(finding.message)
    for related in finding.related:
        lines += [printable(f"  {related.at}: {related.message}"), *_excerpt(related.at, result)]
    lines += paragraph(f"help: {finding.fix}", hanging=6)
    if finding.autofix:
        flags = "--fix" if finding.autofix.is_safe else "--fix --unsafe-fixes"
        lines += paragraph(f"{flags}: {finding.autofix.description}.", hanging=6)
    return lines


def _excerpt(at: Location, result: CheckResult) -> list[str]:
    text = shortened(result.excerpts.get((at.path, at.line), ""), at.column)
    return [f"{at.line:>6} | {printable(text)}"] if text else []


def shortened(line: str, column: int) -> str:
    """The part of a long line that is around `column`."""
    if len(line.strip()) > _EXCERPT_WIDTH:
        start = max(column - _EXCERPT_WIDTH // 3, 0)
        end = start + _EXCERPT_WIDTH
        line = "..." * (start > 0) + line[start:end] + "..." * (end < len(line))
    return line.expandtabs(1).strip()


def effective(job: Effective) -> list[str]:
    lines = [
        f"Effective settings of the {job.framework + ' job' if job.framework else 'setup'} at "
        f"{_line(job.at)}:"
    ]
    known = [value.value for value in job.values.values() if isinstance(value, Known)]
    width = max(len(_shown(value)) for value in ("unknown", *known)) + 1
    for name, value in job.values.items():
        label = f"  {name.replace('_', ' '):<15}"
        if not isinstance(value, Known):
            lines.append(f"{label}{'unknown':<{width}} needs {getattr(value, 'needs', '')}")
            continue
        source = _line(value.at) if value.at else _DERIVED.get(name, "default")
        lost = "".join(
            f"; overrides {_shown(each.value)} at {_line(each.at)}" for each in value.lost
        )
        lines.append(f"{label}{_shown(value.value):<{width}} {source}{lost}")
    return [printable(line) for line in lines]


def _line(at: Location | None) -> str:
    return f"{at.path}:{at.line}" if at else "an unknown place"


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _undecided(result: CheckResult) -> list[str]:
    rules_by_need: dict[str, list[str]] = {}
    for undecided in result.undecided:
        rules_by_need.setdefault(undecided.needs, []).append(undecided.rule)
    lines = []
    for needs, rules in rules_by_need.items():
        verb = "needs" if len(rules) == 1 else "need"
        named = ", ".join(rules)
        if len(rules) > _RULES_NAMED:
            named = (
                f"{', '.join(rules[: _RULES_NAMED - 1])} and {len(rules) - _RULES_NAMED + 1} more"
            )
        lines += paragraph(f"{named}: {verb} {needs}", hanging=2)
    return ["Undecided:", *lines] if lines else []


def _unchecked(result: CheckResult) -> list[str]:
    lines = [
        line
        for path, reason in result.unchecked
        for line in paragraph(f"{path}: {reason}", hanging=2)
    ]
    return ["Not checked:", *lines] if lines else []


def _mended(result: CheckResult) -> list[str]:
    lines = []
    for finding in result.fixed or ():
        if autofix := finding.autofix:
            grade = "" if autofix.is_safe else ", unsafe"
            text = f"{_line(finding.at)}: {autofix.description} [{finding.rule}{grade}]"
            lines += paragraph(text, hanging=2)
    return ["Would fix:" if result.diff else "Fixed:", *lines] if lines else []


def _unmended(result: CheckResult) -> list[str]:
    lines = [
        line
        for rule, at, reason in result.not_fixed or ()
        for line in paragraph(f"{_line(at)}: {reason} [{rule}]", hanging=2)
    ]
    return ["Not fixed:", *lines] if lines else []


def _fixes(result: CheckResult) -> list[str]:
    mended = result.fixed or []
    offered = [f.autofix.is_safe for f in result.findings if f.autofix and f not in mended]
    counts = {
        "would be fixed" if result.diff else "fixed": len(mended),
        "held back": len(result.not_fixed or ()),
        "with a fix under --fix": offered.count(True),
        "with a fix under --unsafe-fixes": offered.count(False),
    }
    parts = [f"{counted(count, 'finding')} {state}" for state, count in counts.items() if count]
    if parts:
        return [f"{', '.join(parts)}."]
    return [] if result.fixed is None else ["Nothing to fix."]


def summary(result: CheckResult) -> list[str]:
    severities = [finding.severity for finding in result.findings]
    counts = [counted(severities.count(s), s) for s in SEVERITIES if s in severities]
    text = f"{', '.join(counts) or 'No findings'} in {counted(len(result.files), 'file')}"
    text += f", by {counted(result.rules_applied, 'rule')}"
    if undecided := {each.rule for each in result.undecided}:
        text += f", {len(undecided)} of them undecided"
    if result.silenced:
        text += f"; {counted(len(result.silenced), 'finding')} silenced"
    releases = [f"{name} {r.version} ({r.source})" for name, r in sorted(result.releases.items())]
    checked_for = [f"Checked for {', '.join(releases)}."] if releases else []
    return [f"{text}.", *_fixes(result), *checked_for]
