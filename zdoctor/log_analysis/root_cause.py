"""Select the error that caused a job to fail, which is often not the first one printed."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.records import RECOVERY_LINES, ErrorRecord

# The signature kinds that a rank reports when another rank has hung or died.
PEER_ERROR_KINDS = ("wait", "lost")
# The signature kinds of an error in the process that printed it.
_PRIMARY_KINDS = ("cause", "common")
# An error counts as caught if more than this many lines follow it and no fatal error does.
_MAX_TRAILING_LINES = 150
# A line at level ERROR counts as the failure if no more than this many lines follow it.
_LAST_LINES = 3
# How many progress lines may still follow a crash: the peers print a little more, and buffered
# output is flushed late.
_LATE_LINES = 200


class RootCause(NamedTuple):
    """The first real error, the errors that followed, and those that did not end the job."""

    first: ErrorRecord | None
    follow_on: list[ErrorRecord]
    recovered: list[ErrorRecord]


def find_root_cause(
    records: list[ErrorRecord], rank_table: RankTable, progress: int, lines: int, finished_at: int
) -> RootCause:
    """Divide a log's errors into the root cause, follow-on errors and recovered errors.

    `progress` and `lines` are the log's totals of progress lines and of all lines. `finished_at` is
    the number of the last line that reports the end of training, or 0.
    """
    records = sorted(records, key=lambda each: each.line)
    fatal_errors = [each for each in records if _is_fatal_error(each)]
    recovered: list[ErrorRecord] = []
    candidates: list[ErrorRecord] = []
    for record in records:
        next_fatal = next(
            (e for e in fatal_errors if e.line > record.line and e.key != record.key), None
        )
        progress_after = (next_fatal.progress if next_fatal else progress) - record.progress
        is_finished = not next_fatal and finished_at > record.line
        is_far_from_end = not next_fatal and lines - record.line > _MAX_TRAILING_LINES
        is_recurring = any(each.key == record.key and not each.is_fatal for each in recovered)
        is_far_from_end |= is_recurring and not next_fatal
        # Ranks often report lost peers while a finished job shuts down.
        is_finished |= not next_fatal and finished_at > 0 and record.kind in ("lost", "suspect")
        is_recovered = _is_recovered(
            record, progress_after, bool(next_fatal), is_finished, is_far_from_end
        )
        if is_recovered or (
            progress_after >= RECOVERY_LINES and _rank_continued(record, rank_table)
        ):
            recovered.append(record)
        else:
            candidates.append(record)
    first = _select_first(candidates, rank_table)
    if (
        first
        and first.kind in PEER_ERROR_KINDS
        and (missed := _error_of_missing_rank(recovered, first, candidates, rank_table))
    ):
        first, recovered = missed, [each for each in recovered if each is not missed]
    if first is None and (last := _last_words(records, progress, lines, finished_at)):
        return RootCause(last, [], [each for each in records if each is not last])
    if first is None:
        return RootCause(None, [], records)
    # A different, non-fatal error that was printed before the root cause must have been caught.
    early = [
        e for e in candidates if e.line < first.line and e.kind in _PRIMARY_KINDS and not e.is_fatal
    ]
    early = [each for each in early if each.key != first.key]
    excluded = {id(first), *map(id, early)}
    return RootCause(
        first, [each for each in candidates if id(each) not in excluded], recovered + early
    )


def _last_words(
    records: list[ErrorRecord], progress: int, lines: int, finished_at: int
) -> ErrorRecord | None:
    """Return a logged error at which the log stops, as when a script logs one and exits."""
    last = records[-1] if records else None
    if last and last.is_log_message and not last.handled_as and not finished_at:
        return last if last.progress == progress and lines - last.line <= _LAST_LINES else None
    return None


def _is_fatal_error(record: ErrorRecord) -> bool:
    return record.kind != "noise" and record.handled_as != "ignored" and record.is_fatal


def _rank_continued(record: ErrorRecord, rank_table: RankTable) -> bool:
    """Return whether the rank reported progress after an error with a `[rankN]:` prefix.

    If so, the prefix came from a logger and not from torch's excepthook, and the error was caught.
    """
    may_be_logged = (
        record.from_excepthook and not record.from_entry_point and record.origin.rank is not None
    )
    return (
        may_be_logged
        and rank_table.last_progress_line.get(record.origin.rank or 0, 0) > record.line
    )


def _error_of_missing_rank(
    recovered: list[ErrorRecord],
    peer_error: ErrorRecord,
    candidates: list[ErrorRecord],
    rank_table: RankTable,
) -> ErrorRecord | None:
    """Return an error that looked recovered, but whose rank the other ranks then waited for."""
    waiting = waiting_ranks(candidates, rank_table)
    for record in reversed(recovered):
        rank = rank_table.resolve(record.origin).rank
        is_unhandled = record.kind in _PRIMARY_KINDS and not (
            record.handled_as or record.is_log_message
        )
        is_near = record.is_fatal or peer_error.progress - record.progress < _LATE_LINES
        if is_unhandled and is_near and rank is not None and waiting and rank not in waiting:
            return record if rank_table.last_progress_line.get(rank, 0) < record.line else None
    return None


def waiting_ranks(records: list[ErrorRecord], rank_table: RankTable) -> list[int]:
    """Return the ranks that reported a timeout or a lost peer."""
    origins = (o for each in records if each.kind in PEER_ERROR_KINDS for o in each.origins)
    return sorted(rank_table.timed_out_unread.union(rank_table.ranks_of(origins)))


def _is_recovered(
    record: ErrorRecord,
    progress_after: int,
    has_later_fatal: bool,
    is_finished: bool,
    is_far_from_end: bool,
) -> bool:
    """Return whether the job survived the error.

    `progress_after` counts the progress lines up to the next fatal error or the end of the log.
    """
    if record.handled_as == "ignored":
        return True
    if record.kind == "noise":
        return progress_after >= RECOVERY_LINES
    # A script can try to launch again. If it does not, its next lines may still say "finished".
    if record.signature and record.signature.bare == "start":
        return progress_after >= RECOVERY_LINES or (record.handled_as == "retried" and is_finished)
    if (
        record.handled_as == "retried"
        and progress_after
        and not (record.is_fatal and has_later_fatal)
    ):
        return True
    if not record.is_fatal:
        is_weak = record.is_log_message or bool(record.handled_as)
        return (
            progress_after >= RECOVERY_LINES
            or is_finished
            or is_far_from_end
            or (is_weak and not has_later_fatal)
        )
    # A script may catch an error at its top level, and that traceback looks exactly like a fatal
    # one.
    if record.frames and not record.from_excepthook and record.kind != "exit":
        return progress_after >= (
            _LATE_LINES if has_later_fatal else 1 if is_finished else 2 * RECOVERY_LINES
        )
    return False


def _select_first(records: list[ErrorRecord], rank_table: RankTable) -> ErrorRecord | None:
    """Return the earliest record of the highest tier that has any."""

    def earliest(*kinds: str) -> ErrorRecord | None:
        return next((each for each in records if each.kind in kinds), None)

    def is_before(kind: str, record: ErrorRecord) -> bool:
        return bool((other := earliest(kind)) and other.line < record.line)

    def was_waiting(record: ErrorRecord) -> bool:
        rank = rank_table.resolve(record.origin).rank
        peer_errors = (
            each for each in records if each.kind in PEER_ERROR_KINDS and each.line < record.line
        )
        return rank is not None and any(
            rank in rank_table.ranks_of(each.origins) for each in peer_errors
        )

    def is_follow_on(record: ErrorRecord) -> bool:
        """Return whether a kill or an abort resulted from an earlier failure.

        A launcher kills the rest of a failed job, and NCCL aborts a rank that timed out.
        """
        if record.name == "log/killed" and (
            is_before("stop", record) or is_before("limit", record)
        ):
            return True
        return was_waiting(record) or (record.kind != "kill" and is_before("wait", record))

    def was_caught(record: ErrorRecord) -> bool:
        """Return whether a later fatal error shows that this traceback was only logged."""
        later = (
            e for e in records if e.line > record.line and e.kind in _PRIMARY_KINDS and e.is_fatal
        )
        since = [each.progress - record.progress for each in later if each.key != record.key]
        may_be_caught = bool(record.frames) and not record.from_excepthook
        return (
            may_be_caught
            and bool(since)
            and (bool(record.handled_as) or since[0] >= 2 * RECOVERY_LINES)
        )

    primary = [each for each in records if each.kind in _PRIMARY_KINDS and not was_caught(each)]
    unhandled = [each for each in primary if not (each.is_log_message or each.handled_as)]
    stop = earliest("stop", "limit")
    certain = [each for each in primary if each.is_fatal] + [
        each for each in unhandled if each.kind == "cause"
    ]
    certain += [each for each in records if each.kind == "kill" and not is_follow_on(each)]
    if stop and not any(each.line < stop.line and each.kind != "noise" for each in records):
        # Errors raised while a job is being stopped are not the reason that it stopped.
        certain = [
            each for each in certain if each.name in ("log/host-out-of-memory", "log/node-failure")
        ]
        unhandled = []
    aborts = [each for each in records if each.kind == "abort" and not is_follow_on(each)]
    exits = [each for each in records if each.kind == "exit" and not each.frames]
    weak = [each for each in primary if each.is_log_message or each.handled_as]
    limit = earliest("limit")
    if limit:
        # The job outlived a message that has no traceback, since the scheduler had to end it.
        unhandled = [each for each in unhandled if each.frames]
    tiers = (
        certain,
        unhandled,
        [limit] if limit and not is_before("wait", limit) else [],
        [
            each
            for each in records
            if each.kind == "suspect" and not (stop and stop.line < each.line)
        ],
        [stop]
        if stop and not any(is_before(k, stop) for k in (*PEER_ERROR_KINDS, "abort", "exit"))
        else [],
        aborts,
        [each for each in records if each.kind == "wait"],
        # The last logged error before a failure that has no other explanation.
        weak[-1:] if earliest("lost", "exit") else [],
        [
            e
            for e in exits
            if e.is_first_failure and earliest("lost") and _is_missing_rank(e, records, rank_table)
        ],
        [each for each in records if each.kind == "lost"],
        [each for each in exits if each.is_first_failure],
        exits,
        [each for each in records if each.kind in ("exit", "stop", "kill", "abort")],
    )
    first = next((min(tier, key=lambda each: each.line) for tier in tiers if tier), None)
    # If the log also reports the OOM killer, that explains why the process died.
    if first and first.name in ("log/killed", "log/loader-worker-died"):
        return next((each for each in records if each.name == "log/host-out-of-memory"), first)
    return first


def _is_missing_rank(
    record: ErrorRecord, records: list[ErrorRecord], rank_table: RankTable
) -> bool:
    """Return whether some ranks were waiting, and the record's rank was not one of them."""
    waiting = waiting_ranks(records, rank_table)
    return bool(waiting) and record.origin.rank not in waiting
