"""The text report of `zdoctor triage`."""

from __future__ import annotations

from zdoctor.model.triage import LogFinding, Mention, TriageResult
from zdoctor.reports import terminal
from zdoctor.reports.color import Paint, plain
from zdoctor.reports.terminal import counted, paragraph, section, titled

_MAX_MENTIONS = 6
_MENTION_WIDTH = 150


def render(triage: TriageResult, paint: Paint = plain) -> str:
    has_files = triage.job_files is not None
    blocks = [_finding(finding, has_files, paint) for finding in triage.findings]
    blocks.append(section("Follow-on errors:", _mentions(triage.follow_on), paint))
    blocks.append(section("Errors that did not end the job:", _mentions(triage.passed_over), paint))
    faults = [paragraph(f"{each.at}: {each.severity}[{each.rule}]") for each in triage.other_faults]
    blocks.append(
        section(
            "Other faults in the job's files, which zdoctor check explains:", _first(faults), paint
        )
    )
    shown = {rule for finding in triage.findings for rule in finding.rules if not has_files}
    for rule, needs in triage.undecided:
        if rule not in shown:
            blocks.append(titled("Undecided:", f"{rule} needs {needs}.", "unknown", paint, "", 0))
    notes = [line for path, why in triage.unchecked for line in paragraph(f"{path}: {why}.", "")]
    return terminal.page([*blocks, [verdict(triage, paint), *notes]])


def verdict(triage: TriageResult, paint: Paint = plain) -> str:
    found = terminal.severity_counts([finding.severity for finding in triage.findings], paint)
    lines = f"{triage.lines:,} line{'s' * (triage.lines != 1)}"
    return f"{found or paint('unknown', 'No known error')} in {lines}."


def _finding(finding: LogFinding, has_files: bool, paint: Paint) -> list[str]:
    lines = [terminal.finding_header(finding.at, finding.severity, finding.rule, paint)]
    if finding.error not in finding.message:
        lines.append(terminal.source_line(finding.at.line, _cut(finding.error), paint))
    lines += paragraph(finding.message)
    lines += [terminal.related_line(at, _cut(message), paint) for at, message in finding.related]
    lines += titled("help:", finding.fix, "help", paint)
    if finding.rule in finding.rules:
        lines += titled("rule:", f"zdoctor explain {finding.rule}", "help", paint)
    elif finding.rules and not has_files:
        text = (
            f"perhaps {', '.join(finding.rules)}. The log alone cannot tell; pass the job's "
            "files after it."
        )
        lines += titled("rule:", text, "help", paint)
    return lines


def _mentions(mentions: list[Mention]) -> list[str]:
    return _first([_mention(each) for each in mentions])


def _mention(mention: Mention) -> list[str]:
    ranks = f", {counted(len(mention.ranks), 'rank')}" if mention.ranks else ""
    ranks = f", rank {mention.ranks[0]}" if len(mention.ranks) == 1 else ranks
    return paragraph(f"line {mention.line}{ranks}: {_cut(mention.error)}", hanging=2)


def _first(entries: list[list[str]]) -> list[str]:
    """Return the lines of the first few entries, and how many are left out."""
    lines = [line for entry in entries[:_MAX_MENTIONS] for line in entry]
    if len(entries) > _MAX_MENTIONS:
        lines.append(f"  and {len(entries) - _MAX_MENTIONS} more, which --format json lists")
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _MENTION_WIDTH else f"{text[:_MENTION_WIDTH]}..."
