"""Which of a log's errors came first in cause, which is often not the first in print."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.log_analysis.events import WENT_ON, Event
from zdoctor.log_analysis.ranks import RankTable

ECHOES = ("wait", "lost")
_OWN = ("cause", "common")
# An error with no sign of a failure after it was caught, if the log runs on for so many lines.
_LINES_ON = 150
# When one rank dies, its peers may each print a little more, and buffers empty late.
_LATE_LINES = 200


class RootCause(NamedTuple):
    first: Event | None
    follow_on: list[Event]
    recovered: list[Event]


def rank(
    events: list[Event], rank_table: RankTable, progress: int, lines: int, finished_at: int
) -> RootCause:
    events = sorted(events, key=lambda each: each.line)
    endings = [each for each in events if _is_ending(each)]
    recovered: list[Event] = []
    standing: list[Event] = []
    for event in events:
        ending = next((e for e in endings if e.line > event.line and e.key != event.key), None)
        went_on = (ending.progress if ending else progress) - event.progress
        is_finished = not ending and finished_at > event.line
        is_far = not ending and lines - event.line > _LINES_ON
        is_habit = any(each.key == event.key and not each.is_fatal for each in recovered)
        is_far |= is_habit and not ending
        # Ranks often complain of each other as a finished job shuts down.
        is_finished |= not ending and finished_at > 0 and event.kind in ("lost", "suspect")
        is_over = _is_outlived(event, went_on, bool(ending), is_finished, is_far)
        if is_over or (went_on >= WENT_ON and _worked_on(event, rank_table)):
            recovered.append(event)
        else:
            standing.append(event)
    first = _first(standing, rank_table)
    if (
        first
        and first.kind in ECHOES
        and (last := _last_words(recovered, first, standing, rank_table))
    ):
        first, recovered = last, [each for each in recovered if each is not last]
    if first is None:
        return RootCause(None, [], events)
    # What was printed before the real error and is no echo of it was caught.
    early = [e for e in standing if e.line < first.line and e.kind in _OWN and not e.is_fatal]
    early = [each for each in early if each.key != first.key]
    taken = {id(first), *map(id, early)}
    return RootCause(first, [each for each in standing if id(each) not in taken], recovered + early)


def _is_ending(event: Event) -> bool:
    return event.kind != "noise" and event.doubt != "ignored" and event.is_fatal


def _worked_on(event: Event, rank_table: RankTable) -> bool:
    """Whether its own rank went on, so that the prefix was a logger's and not torch's."""
    is_open = event.is_hooked and not event.is_from_top and event.origin.rank is not None
    return is_open and rank_table.worked_at.get(event.origin.rank or 0, 0) > event.line


def _last_words(
    recovered: list[Event], echo: Event, standing: list[Event], rank_table: RankTable
) -> Event | None:
    """An error that seemed outlived, from a rank that the others then waited for."""
    echoed = echoing(standing, rank_table)
    for event in reversed(recovered):
        who = rank_table.placed(event.origin).rank
        is_plain = event.kind in _OWN and not (event.doubt or event.is_remark)
        is_near = event.is_fatal or echo.progress - event.progress < _LATE_LINES
        if is_plain and is_near and who is not None and echoed and who not in echoed:
            return event if rank_table.worked_at.get(who, 0) < event.line else None
    return None


def echoing(events: list[Event], rank_table: RankTable) -> list[int]:
    return rank_table.ranks_of(o for each in events if each.kind in ECHOES for o in each.origins)


def _is_outlived(
    event: Event, went_on: int, has_ending: bool, is_finished: bool, is_far: bool
) -> bool:
    if event.doubt == "ignored":
        return True
    if event.kind == "noise":
        return went_on >= WENT_ON
    if event.doubt == "retried" and went_on and not (event.is_fatal and has_ending):
        return True
    if not event.is_fatal:
        is_faint = event.is_remark or bool(event.doubt)
        return went_on >= WENT_ON or is_finished or is_far or (is_faint and not has_ending)
    # A script may also catch an error at its top level, where it looks just like a fatal one.
    if event.frames and not event.is_hooked and event.kind != "exit":
        return went_on >= (_LATE_LINES if has_ending else 1 if is_finished else 2 * WENT_ON)
    return False


def _first(events: list[Event], rank_table: RankTable) -> Event | None:
    def earliest(*kinds: str) -> Event | None:
        return next((each for each in events if each.kind in kinds), None)

    def is_before(kind: str, event: Event) -> bool:
        return bool((other := earliest(kind)) and other.line < event.line)

    def has_echoed(event: Event) -> bool:
        who = rank_table.placed(event.origin).rank
        echoes = (each for each in events if each.kind in ECHOES and each.line < event.line)
        return who is not None and any(who in rank_table.ranks_of(each.origins) for each in echoes)

    def is_follow_on(event: Event) -> bool:
        """A launcher kills what is left of a failed job, and NCCL aborts a rank that timed out."""
        if event.name == "log/killed" and (is_before("stop", event) or is_before("limit", event)):
            return True
        return has_echoed(event) or (event.kind != "kill" and is_before("wait", event))

    def was_caught(event: Event) -> bool:
        later = (e for e in events if e.line > event.line and e.kind in _OWN and e.is_fatal)
        since = [each.progress - event.progress for each in later if each.key != event.key]
        is_unsure = bool(event.frames) and not event.is_hooked
        return is_unsure and bool(since) and (bool(event.doubt) or since[0] >= 2 * WENT_ON)

    own = [each for each in events if each.kind in _OWN and not was_caught(each)]
    plain = [each for each in own if not (each.is_remark or each.doubt)]
    stop = earliest("stop", "limit")
    sure = [each for each in own if each.is_fatal] + [
        each for each in plain if each.kind == "cause"
    ]
    sure += [each for each in events if each.kind == "kill" and not is_follow_on(each)]
    if stop and not any(each.line < stop.line and each.kind != "noise" for each in events):
        # What breaks while a job is being stopped is not why it stopped.
        sure = [
            each for each in sure if each.name in ("log/host-out-of-memory", "log/node-failure")
        ]
        plain = []
    silent = [each for each in events if each.kind == "abort" and not is_follow_on(each)]
    exits = [each for each in events if each.kind == "exit" and not each.frames]
    faint = [each for each in own if each.is_remark or each.doubt]
    limit = earliest("limit")
    tiers = (
        sure,
        plain,
        [limit] if limit and not is_before("wait", limit) else [],
        [
            each
            for each in events
            if each.kind == "suspect" and not (stop and stop.line < each.line)
        ],
        [stop] if stop and not any(is_before(k, stop) for k in (*ECHOES, "abort", "exit")) else [],
        silent,
        [each for each in events if each.kind == "wait"],
        # The last thing said before a failure that has no other explanation.
        faint[-1:] if earliest("lost", "exit") else [],
        [e for e in exits if e.is_root and earliest("lost") and _is_absent(e, events, rank_table)],
        [each for each in events if each.kind == "lost"],
        [each for each in exits if each.is_root],
        exits,
        [each for each in events if each.kind in ("exit", "stop", "kill", "abort")],
    )
    first = next((min(tier, key=lambda each: each.line) for tier in tiers if tier), None)
    if first and first.name in ("log/killed", "log/loader-worker-died"):
        return next((each for each in events if each.name == "log/host-out-of-memory"), first)
    return first


def _is_absent(event: Event, events: list[Event], rank_table: RankTable) -> bool:
    echoed = echoing(events, rank_table)
    return bool(echoed) and event.origin.rank not in echoed
