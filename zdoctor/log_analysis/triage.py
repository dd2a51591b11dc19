"""Scan a log once, and assemble the triage result."""

from __future__ import annotations

from collections.abc import Mapping

from zdoctor.log_analysis import explain, linking, root_cause, signatures, skipped_steps
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.reading import LogReader
from zdoctor.log_analysis.records import ErrorRecord
from zdoctor.log_analysis.scanner import Scanner
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, Unchecked, Undecided
from zdoctor.model.triage import LogFinding, Mention, TriageResult

_MIN_LOSSES_FOR_FLAT = 20


def triage(
    path: str, summaries: Mapping[str, str], checked: CheckResult | None = None
) -> TriageResult:
    """Analyse the log at `path`, or standard input if `path` is "-".

    `summaries` maps each rule's name to its summary, which is shown as the cause when a signature
    names a rule and has no cause of its own. `checked` is what `check` found in the job's files.
    """
    log, scanner = LogReader(path), Scanner()
    log.scan(scanner)
    scanner.finish()
    curve, rank_table = scanner.curve, scanner.rank_table
    first, follow_on, recovered = root_cause.find_root_cause(
        scanner.records.kept, rank_table, curve.progress, log.lines, scanner.finished_at
    )
    is_multi_rank = rank_table.is_multi_rank(scanner.records.kept)
    findings = []
    if first:
        findings.append(
            explain.build_finding(first, follow_on, rank_table, log.name, summaries, is_multi_rank)
        )
        if first.kind in root_cause.PEER_ERROR_KINDS:
            follow_on = [each for each in follow_on if each.key != first.key]
        else:
            follow_on = [each for each in follow_on if not explain.same_error(first, each)]
    loss_finding = skipped_steps.diagnose(curve, log.name)
    if loss_finding and not (first and first.name == loss_finding.rule):
        findings.append(loss_finding)
    if log.is_binary and not findings:
        raise UsageError(f"{log.name} is not a text log.")

    other_faults = [each for each in checked.findings if each.severity != "note"] if checked else []
    if checked:
        for index, finding in enumerate(findings):
            findings[index], cause = linking.link(finding, None if index else first, checked)
            other_faults = [each for each in other_faults if each is not cause]
    undecided = _undecided(findings, checked)
    is_flat = curve.losses.count >= _MIN_LOSSES_FOR_FLAT and curve.losses.is_flat
    if scanner.has_deepspeed and is_flat and not (loss_finding or curve.has_skips):
        needs = (
            "DeepSpeed's overflow messages, which could explain the flat loss. Recent versions "
            'print them only with "log_level": "info" in the DeepSpeed config'
        )
        undecided.append(Undecided(skipped_steps.RULE, needs))
    caveats = []
    if log.read_error:
        caveats.append(f"the log {log.read_error}, and was read only up to line {log.lines}")
    if scanner.records.dropped:
        caveats.append(
            f"the log has too many different errors, so {scanner.records.dropped} were not analysed"
        )
    if log.repeated_bytes:
        caveats.append(
            "the log keeps repeating the same kinds of errors or warnings, so "
            f"{log.repeated_bytes / 1e6:,.1f} MB of it were only skimmed, and the counts and "
            "the lists of ranks may be incomplete"
        )
    if not findings:
        caveats.append("finding no error does not prove that the job was healthy")
    return TriageResult(
        log.name,
        log.lines,
        findings,
        _mentions(follow_on, rank_table, is_multi_rank),
        _mentions(recovered, rank_table, is_multi_rank),
        undecided,
        [Unchecked(log.name, caveat) for caveat in caveats]
        + (checked.unchecked if checked else []),
        len({each.name for each in signatures.signatures()}),
        checked.files if checked else None,
        tuple(other_faults),
    )


def _undecided(findings: list[LogFinding], checked: CheckResult | None) -> list[Undecided]:
    """Return the rules that could explain a finding, and that nothing has confirmed or cleared."""
    rules = [rule for finding in findings for rule in finding.rules if rule != finding.rule]
    if checked:
        return [each for each in checked.undecided if each.rule in rules]
    needs = "the job's files to confirm that this is the cause; pass them after the log"
    return [Undecided(rule, needs) for rule in rules]


def _mentions(
    records: list[ErrorRecord], rank_table: RankTable, is_multi_rank: bool
) -> list[Mention]:
    """Group `records` by error, in order of first appearance."""
    by_key: dict[str, list[ErrorRecord]] = {}
    for record in sorted(records, key=lambda each: each.line):
        by_key.setdefault(record.key, []).append(record)
    mentions = []
    for group in by_key.values():
        origins = (origin for each in group for origin in each.origins)
        ranks = tuple(rank_table.ranks_of(origins)) if is_multi_rank else ()
        count = sum(each.count for each in group)
        mentions.append(Mention(group[0].line, group[0].text, count, ranks))
    return mentions
