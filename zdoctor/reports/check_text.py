"""A check's findings, for people."""

from __future__ import annotations

from zdoctor.model.findings import SEVERITIES, Diagnosis, Finding
from zdoctor.model.values import Location
from zdoctor.reports.terminal import counted, page, paragraph, printable

_EXCERPT_WIDTH = 110


def render(diagnosis: Diagnosis) -> str:
    blocks = [_finding(finding, diagnosis) for finding in diagnosis.findings]
    blocks += [_undecided(diagnosis), _unchecked(diagnosis), _summary(diagnosis)]
    return page(blocks)


def _finding(finding: Finding, diagnosis: Diagnosis) -> list[str]:
    lines = [printable(f"{finding.at}: {finding.severity}[{finding.rule}]")]
    lines += _excerpt(finding.at, diagnosis)
    lines += paragraph(finding.message)
    for related in finding.related:
        lines += [printable(f"  {related.at}: {related.message}"), *_excerpt(related.at, diagnosis)]
    return lines + paragraph(f"help: {finding.fix}", hanging=6)


def _excerpt(at: Location, diagnosis: Diagnosis) -> list[str]:
    text = diagnosis.excerpts.get((at.path, at.line), "")
    if len(text.strip()) > _EXCERPT_WIDTH:
        start = max(at.column - _EXCERPT_WIDTH // 3, 0)
        end = start + _EXCERPT_WIDTH
        text = "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
    return [f"{at.line:>6} | {printable(text.expandtabs(1).strip())}"] if text.strip() else []


def _undecided(diagnosis: Diagnosis) -> list[str]:
    rules_by_need: dict[str, list[str]] = {}
    for undecided in diagnosis.undecided:
        rules_by_need.setdefault(undecided.needs, []).append(undecided.rule)
    lines = []
    for needs, rules in rules_by_need.items():
        verb = "needs" if len(rules) == 1 else "need"
        lines += paragraph(f"{', '.join(rules)}: {verb} {needs}", hanging=2)
    return ["Undecided:", *lines] if lines else []


def _unchecked(diagnosis: Diagnosis) -> list[str]:
    lines = [
        line
        for path, reason in diagnosis.unchecked
        for line in paragraph(f"{path}: {reason}", hanging=2)
    ]
    return ["Not checked:", *lines] if lines else []


def _summary(diagnosis: Diagnosis) -> list[str]:
    severities = [finding.severity for finding in diagnosis.findings]
    counts = [counted(severities.count(s), s) for s in SEVERITIES if s in severities]
    text = f"{', '.join(counts) or 'No findings'} in {counted(len(diagnosis.files), 'file')}"
    text += f", by {counted(diagnosis.rules_applied, 'rule')}"
    if undecided := {each.rule for each in diagnosis.undecided}:
        text += f", {len(undecided)} of them undecided"
    releases = [
        f"{name} {r.version} ({r.source})" for name, r in sorted(diagnosis.releases.items())
    ]
    if releases:
        return [f"{text}.", f"Checked for {', '.join(releases)}."]
    return [f"{text}."]
