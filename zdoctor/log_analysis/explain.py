"""Build the finding for the first real error, and work out which rank failed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from zdoctor.log_analysis.prefixes import Origin
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.records import ErrorRecord
from zdoctor.log_analysis.root_cause import PEER_ERROR_KINDS, waiting_ranks
from zdoctor.model.findings import Related
from zdoctor.model.triage import LogFinding
from zdoctor.model.values import Location

_OOM_KILL_NAMES = ("log/killed", "log/host-out-of-memory")
# The most likely rule for a hang, by the frames in which a rank was waiting.
_RULES_BY_FRAME = {
    "save-on-some-ranks": re.compile(r" (save_checkpoint|save_model|save_state|state_dict)\b"),
    "ddp-forward-on-some-ranks": re.compile(r" _sync_(module_)?buffers"),
    "sharded-forward-on-some-ranks": re.compile(r" _?(pre_forward_)?unshard| fetch_sub_module"),
    "step-skipped-on-some-ranks": re.compile(r" backward\b"),
    "loop-left-on-some-ranks": re.compile(r"parallel/distributed.py _pre_forward$"),
}


def build_finding(
    first: ErrorRecord,
    follow_on: list[ErrorRecord],
    rank_table: RankTable,
    path: str,
    summaries: Mapping[str, str],
    is_multi_rank: bool,
) -> LogFinding:
    """Return the finding for `first`, the root cause in the log at `path`.

    `summaries` maps rule names to their summaries, which stand in for a signature's missing cause.
    Unless `is_multi_rank`, the message does not mention ranks.
    """
    signature, at = first.signature, Location(path, first.line)
    related = [Related(frame, "the last frame in your code") for frame in first.user_frames[-1:]]
    related += [Related(Location(path, n), f"chained exception: {text}") for n, text in first.chain]
    rules = signature.rules if signature else ()
    if signature:
        cause, fix = signature.cause or summaries.get(signature.name, ""), signature.fix
        rules = rules if signature.name.startswith("log/") else (signature.name,)
    else:
        cause = "zdoctor does not recognise this error, and cannot name its cause."
        fix = "read the log around this line; `zdoctor triage LOG PATH` checks the job's files too."
    if first.is_log_message or (first.handled_as and not first.is_fatal):
        cause += " It may have been handled, but it is the last error that the job logged."
    error = first.text if first.text.endswith((".", "!", "?")) else f"{first.text}."

    if first.kind in PEER_ERROR_KINDS:
        ranks, evidence = _find_missing_ranks([first, *follow_on], rank_table)
        failed = rank_table.resolve(Origin(ranks[0])) if len(ranks) == 1 else Origin()
        cause = f"{cause} {evidence}" if is_multi_rank else cause
        message = f"{cause} The first error reported is: {error}"
        frames = "\n".join(
            each.frames for each in (first, *follow_on) if each.kind in PEER_ERROR_KINDS
        )
        likely = [rule for rule, pattern in _RULES_BY_FRAME.items() if pattern.search(frames)]
        rules = tuple(dict.fromkeys([*likely, *rules])) if rules else ()
    elif first.kind in ("limit", "stop"):
        failed, ranks, message = Origin(), [], f"{cause} The log says: {error}"
    else:
        failed, ranks = _find_failed_rank(first, follow_on, rank_table)
        message = _describe_error(f"{error} {cause}", failed, ranks, is_multi_rank)
    since = signature.since if signature else None
    finding = LogFinding(first.name, "error", message, fix, at, tuple(related), since, first.text)
    return finding._replace(
        rank=failed.rank,
        ranks=tuple(ranks),
        local_rank=failed.local_rank,
        host=failed.host,
        rules=rules,
    )


def same_error(first: ErrorRecord, other: ErrorRecord) -> bool:
    """Return whether two records report one error. SIGKILL and the OOM killer count as one."""
    return other.key == first.key or (
        first.name in _OOM_KILL_NAMES and other.name in _OOM_KILL_NAMES
    )


def _find_failed_rank(
    first: ErrorRecord, follow_on: list[ErrorRecord], rank_table: RankTable
) -> tuple[Origin, list[int]]:
    """Return the process that raised `first`, and every rank that has the same error."""
    duplicates = [first, *(each for each in follow_on if same_error(first, each))]
    ranks = rank_table.ranks_of(origin for each in duplicates for origin in each.origins)
    failed = rank_table.resolve(first.origin)
    if failed.rank is not None:
        return failed, ranks
    # The error has no rank prefix, so take the rank from another report of the same failure.
    first_failures = [
        each
        for each in follow_on
        if each.is_first_failure and _may_be_same_process(failed, each.origin)
    ]
    waiting = waiting_ranks(follow_on, rank_table)
    same = [
        rank_table.resolve(o)
        for each in duplicates
        for o in each.origins
        if _may_be_same_process(failed, o)
    ]
    candidates = [each.origin for each in first_failures if same_error(first, each)]
    candidates = candidates or [each for each in same if each.rank is not None]
    # Trust the launcher's first failure only if no unprefixed peer failed too, since the launcher
    # may have noticed that peer first.
    other_errors = (
        e for e in follow_on if e.frames and e.kind != "exit" and not same_error(first, e)
    )
    if not candidates and all(rank_table.ranks_of(each.origins) for each in other_errors):
        exit_kinds = ("exit", "abort")
        candidates = [
            e.origin
            for e in first_failures
            if e.kind in exit_kinds and e.origin.rank not in waiting
        ]
    if len({each.rank for each in candidates}) == 1:
        failed = rank_table.resolve(candidates[0])
    elif not candidates and waiting and len(silent := rank_table.silent_ranks(waiting)) == 1:
        failed = rank_table.resolve(failed._replace(rank=silent.pop()))
    return failed, sorted({*ranks, *([] if failed.rank is None else [failed.rank])})


def _may_be_same_process(one: Origin, other: Origin) -> bool:
    pairs = (one.task, other.task), (one.local_rank, other.local_rank)
    return all(a is None or b is None or a == b for a, b in pairs)


def _find_missing_ranks(records: list[ErrorRecord], rank_table: RankTable) -> tuple[list[int], str]:
    """Return the ranks that the others waited for, and a sentence that gives the evidence."""
    if behind := rank_table.ranks_behind():
        return behind, f"The log shows that {format_ranks(behind)} never entered the collective."
    waiting = waiting_ranks(records, rank_table)
    silent = rank_table.silent_ranks(waiting)
    groups: dict[tuple[int, str], list[int]] = {}
    for rank, work in sorted(rank_table.stuck_in.items()):
        groups.setdefault(work, []).append(rank)
    ordered = sorted(groups.items(), key=lambda each: len(each[1]))
    if len(groups) > 1 and not silent:
        collectives = (
            f"{format_ranks(ranks)} in {what} (sequence number {n})"
            for (n, what), ranks in ordered[:4]
        )
        has_minority = len(groups) == 2 and len(ordered[0][1]) < len(ordered[1][1])
        evidence = f"The ranks are waiting in different collectives: {'; '.join(collectives)}."
        return ordered[0][1] if has_minority else [], evidence
    if not waiting:
        return [], "The log does not show which rank failed."
    seen = f"{format_ranks(waiting).capitalize()} waited for a peer"
    # The launcher stops all ranks at the first timeout, so a rank that reported none is a suspect
    # only if at least half of the ranks did report one.
    if silent and len(silent) <= len(waiting):
        return silent, f"{seen} and {format_ranks(silent)} did not, so look there first."
    return [], f"{seen}, but the log does not show which rank failed."


def _describe_error(text: str, failed: Origin, ranks: list[int], is_multi_rank: bool) -> str:
    """Return the message for an error and its cause, `text`, saying where it occurred."""
    process = _format_process(failed) if is_multi_rank else None
    where = f"{process} ({failed.host})" if process and failed.host else process or failed.host
    message = f"The first real error is{f' on {where}' if where else ''}: {text}"
    if not is_multi_rank:
        return message
    others = [rank for rank in ranks if rank != failed.rank]
    if not process:
        message += f" The log does not show which rank failed{' first' if others else ''}."
    return f"{message} The same error is on {format_ranks(others)}." if others else message


def _format_process(origin: Origin) -> str | None:
    if origin.rank is not None:
        return f"rank {origin.rank}"
    if origin.local_rank is not None:
        return f"local rank {origin.local_rank}"
    if origin.task is not None:
        return f"task {origin.task}"
    return None


def format_ranks(ranks: Sequence[int]) -> str:
    """Format sorted ranks as in "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [f"{a}{'-' if b > a + 1 else ', '}{b}" if b > a else str(a) for a, b in runs[:12]]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}{', ...' * (len(runs) > 12)}"
