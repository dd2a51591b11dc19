"""What a log showed, for people."""

from __future__ import annotations

from zdoctor.model.triage import LogFinding, Mention, TriageResult
from zdoctor.reports.terminal import counted, page, paragraph, printable

_MENTIONS = 6
_MENTION_WIDTH = 150


def render(triage: TriageResult) -> str:
    blocks = [*map(_finding, triage.findings)]
    blocks.append(_mentions("Beneath it, as its consequences or after it:", triage.follow_on))
    blocks.append(_mentions("Passed over, as not what ended the job:", triage.passed_over))
    told = {rule for finding in triage.findings for rule in finding.rules}
    for rule, needs in triage.undecided:
        blocks.append([] if rule in told else paragraph(f"Undecided: {rule} needs {needs}.", ""))
    notes = [line for path, why in triage.unchecked for line in paragraph(f"{path}: {why}.", "")]
    return page([*blocks, [verdict(triage), *notes]])


def verdict(triage: TriageResult) -> str:
    lines = f"{triage.lines:,} line{'s' * (triage.lines != 1)}"
    severities = [finding.severity for finding in triage.findings]
    counts = [counted(severities.count(each), each) for each in dict.fromkeys(severities)]
    return f"{', '.join(counts) or 'Nothing recognised'} in {lines}."


def _finding(finding: LogFinding) -> list[str]:
    lines = [printable(f"{finding.at}: {finding.severity}[{finding.rule}]")]
    if finding.error not in finding.message:
        lines.append(f"{finding.at.line:>6} | {printable(_cut(finding.error))}")
    lines += paragraph(finding.message)
    lines += [printable(f"  {each.at}: {_cut(each.message)}") for each in finding.related]
    lines += paragraph(f"help: {finding.fix}", hanging=6)
    if finding.rule in finding.rules:
        return [*lines, f"  rule: zdoctor explain {finding.rule}"]
    if finding.rules:
        lines += paragraph(
            f"rule: perhaps {', '.join(finding.rules)}. The log alone cannot tell; run "
            "zdoctor check on the job's files.",
            hanging=6,
        )
    return lines


def _mentions(title: str, mentions: list[Mention]) -> list[str]:
    lines = []
    for each in mentions[:_MENTIONS]:
        who = f", {counted(len(each.ranks), 'rank')}" if each.ranks else ""
        who = f", rank {each.ranks[0]}" if len(each.ranks) == 1 else who
        lines += paragraph(f"line {each.line}{who}: {_cut(each.error)}", hanging=2)
    if len(mentions) > _MENTIONS:
        lines.append(f"  and {len(mentions) - _MENTIONS} more, which --format json lists")
    return [title, *lines] if lines else []


def _cut(text: str) -> str:
    return text if len(text) <= _MENTION_WIDTH else f"{text[:_MENTION_WIDTH]}..."
