"""The text report of `zdoctor triage`."""

from __future__ import annotations

from zdoctor.model.triage import LogFinding, Mention, TriageResult
from zdoctor.reports import terminal
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import counted, paragraph, section, titled

_MAX_MENTIONS = 6
_MENTION_WIDTH = 150


def render(triage: TriageResult, paint: Paint = plain) -> str:
    blocks = [_finding(finding, paint) for finding in triage.findings]
    blocks.append(section("Follow-on errors:", _mentions(triage.follow_on), paint))
    blocks.append(section("Errors that did not end the job:", _mentions(triage.passed_over), paint))
    shown = {rule for finding in triage.findings for rule in finding.rules}
    for rule, needs in triage.undecided:
        if rule not in shown:
            blocks.append(titled("Undecided:", f"{rule} needs {needs}.", "unknown", paint, "", 0))
    notes = [line for path, why in triage.unchecked for line in paragraph(f"{path}: {why}.", "")]
    return terminal.page([*blocks, [verdict(triage, paint), *notes]])


def verdict(triage: TriageResult, paint: Paint = plain) -> str:
    found = terminal.severity_counts([finding.severity for finding in triage.findings], paint)
    lines = f"{triage.lines:,} line{'s' * (triage.lines != 1)}"
    return f"{found or paint('unknown', 'No known error')} in {lines}."


def _finding(finding: LogFinding, paint: Paint) -> list[str]:
    lines = [terminal.finding_header(finding.at, finding.severity, finding.rule, paint)]
    if finding.error not in finding.message:
        lines.append(terminal.source_line(finding.at.line, _cut(finding.error), paint))
    lines += paragraph(finding.message)
    lines += [terminal.related_line(at, _cut(message), paint) for at, message in finding.related]
    lines += titled("help:", finding.fix, "help", paint)
    if finding.rule in finding.rules:
        lines += titled("rule:", f"zdoctor explain {finding.rule}", "help", paint)
    elif finding.rules:
        text = (
            f"perhaps {', '.join(finding.rules)}. The log alone cannot tell; run zdoctor check on "
            "the job's files."
        )
        lines += titled("rule:", text, "help", paint)
    return lines


def _mentions(mentions: list[Mention]) -> list[str]:
    lines = []
    for each in mentions[:_MAX_MENTIONS]:
        ranks = f", {counted(len(each.ranks), 'rank')}" if each.ranks else ""
        ranks = f", rank {each.ranks[0]}" if len(each.ranks) == 1 else ranks
        lines += paragraph(f"line {each.line}{ranks}: {_cut(each.error)}", hanging=2)
    if len(mentions) > _MAX_MENTIONS:
        lines.append(f"  and {len(mentions) - _MAX_MENTIONS} more, which --format json lists")
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _MENTION_WIDTH else f"{text[:_MENTION_WIDTH]}..."
