"""One pass over a log, and the judgement on it."""

from __future__ import annotations

from collections.abc import Mapping

from zdoctor.log_analysis import explain, root_cause, signatures, skipped_steps
from zdoctor.log_analysis.events import Event
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.reading import Log
from zdoctor.log_analysis.scanner import Scanner
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import Unchecked, Undecided
from zdoctor.model.triage import Mention, TriageResult

_FLAT_LOSSES = 20


def triage(path: str, summaries: Mapping[str, str]) -> TriageResult:
    """`summaries` has each rule's, which serves as the cause of the error that it foretells."""
    log, heard = Log(path), Scanner()
    log.play(heard)
    heard.finish()
    curve, rank_table = heard.curve, heard.rank_table
    first, follow_on, recovered = root_cause.rank(
        heard.events.kept, rank_table, curve.progress, log.lines, heard.finished_at
    )
    findings = []
    if first:
        findings.append(explain.tell(first, follow_on, rank_table, log.name, summaries))
        if first.kind in root_cause.ECHOES:
            follow_on = [each for each in follow_on if each.key != first.key]
        else:
            follow_on = [each for each in follow_on if not explain.same_error(first, each)]
    stall = skipped_steps.judge(curve, log.name)
    if stall and not (first and first.name == stall.rule):
        findings.append(stall)
    if log.is_binary and not findings:
        raise UsageError(f"{log.name} is not a text log.")

    needs = "the job's files, to tell whether this is the cause: run zdoctor check on them"
    undecided = [Undecided(rule, needs) for f in findings for rule in f.rules if rule != f.rule]
    is_flat = curve.losses.count >= _FLAT_LOSSES and curve.losses.is_flat
    if heard.has_deepspeed and is_flat and not (stall or curve.has_skips):
        needs = (
            "DeepSpeed's overflow lines, since the loss is flat. Recent releases print them only "
            'with "log_level": "info" in the DeepSpeed config'
        )
        undecided.append(Undecided(skipped_steps.RULE, needs))
    gaps = []
    if log.damage:
        gaps.append(f"it {log.damage}, and was read only up to line {log.lines}")
    if heard.events.dropped:
        gaps.append(f"of its many different errors, {heard.events.dropped} were not weighed")
    if not findings:
        gaps.append("no failure was recognised in it, which does not show that the job was sound")
    return TriageResult(
        log.name,
        log.lines,
        findings,
        _mentions(follow_on, rank_table),
        _mentions(recovered, rank_table),
        undecided,
        [Unchecked(log.name, gap) for gap in gaps],
        len({each.name for each in signatures.signatures()}),
    )


def _mentions(events: list[Event], rank_table: RankTable) -> list[Mention]:
    alike: dict[str, list[Event]] = {}
    for event in sorted(events, key=lambda each: each.line):
        alike.setdefault(event.key, []).append(event)
    return [
        Mention(
            same[0].line,
            same[0].text,
            sum(each.count for each in same),
            tuple(rank_table.ranks_of(origin for each in same for origin in each.origins)),
        )
        for same in alike.values()
    ]
