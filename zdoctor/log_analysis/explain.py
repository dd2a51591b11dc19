"""Puts the first real error into words, with the rank to blame."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from zdoctor.log_analysis.events import Event
from zdoctor.log_analysis.prefixes import Origin
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.root_cause import ECHOES, echoing
from zdoctor.model.findings import Related
from zdoctor.model.triage import LogFinding
from zdoctor.model.values import Location

_DEATHS = ("log/killed", "log/host-out-of-memory")
# The rule that fits best the place where a rank waits.
_WAITS_IN = {
    "save-on-some-ranks": re.compile(r" (save_checkpoint|save_model|save_state|state_dict)\b"),
    "ddp-forward-on-some-ranks": re.compile(r" _sync_(module_)?buffers"),
    "sharded-forward-on-some-ranks": re.compile(r" _?(pre_forward_)?unshard| fetch_sub_module"),
    "step-skipped-on-some-ranks": re.compile(r" backward\b"),
    "loop-left-on-some-ranks": re.compile(r"parallel/distributed.py _pre_forward$"),
}


def tell(
    first: Event,
    follow_on: list[Event],
    rank_table: RankTable,
    path: str,
    summaries: Mapping[str, str],
) -> LogFinding:
    signature, at = first.signature, Location(path, first.line)
    related = [Related(first.own_code, "the last frame in your code")] if first.own_code else []
    related += [Related(Location(path, n), f"in the same chain: {text}") for n, text in first.chain]
    rules = signature.rules if signature else ()
    if signature:
        cause, fix = signature.cause or summaries.get(signature.name, ""), signature.fix
        rules = rules if signature.name.startswith("log/") else (signature.name,)
    else:
        cause = "zdoctor does not recognise this error, so it knows no cause or rule for it."
        fix = (
            "read the log around this line; `zdoctor check` on the job's files may name the fault."
        )
    if first.is_remark or (first.doubt and not first.is_fatal):
        cause += " It may have been handled, but it is the last complaint before the job failed."
    error = first.text if first.text.endswith((".", "!", "?")) else f"{first.text}."

    if first.kind in ECHOES:
        ranks, clue = _absent([first, *follow_on], rank_table)
        who = rank_table.placed(Origin(ranks[0])) if len(ranks) == 1 else Origin()
        message = f"{cause} {clue} The first report of it: {error}"
        frames = "\n".join(each.frames for each in (first, *follow_on) if each.kind in ECHOES)
        fitting = [rule for rule, place in _WAITS_IN.items() if place.search(frames)]
        rules = tuple(dict.fromkeys([*fitting, *rules])) if rules else ()
    elif first.kind in ("limit", "stop"):
        who, ranks, message = Origin(), [], f"{cause} The log says: {error}"
    else:
        who, ranks = _blamed(first, follow_on, rank_table)
        others = [rank for rank in ranks if rank != who.rank]
        also = f" The same is on {format_ranks(others)}." if others else ""
        message = f"The first real error is on {_named(who)}: {error} {cause}{also}"
    since = signature.since if signature else None
    finding = LogFinding(first.name, "error", message, fix, at, tuple(related), since, first.text)
    return finding._replace(
        rank=who.rank, ranks=tuple(ranks), local_rank=who.local_rank, host=who.host, rules=rules
    )


def same_error(first: Event, other: Event) -> bool:
    return other.key == first.key or (first.name in _DEATHS and other.name in _DEATHS)


def _blamed(
    first: Event, follow_on: list[Event], rank_table: RankTable
) -> tuple[Origin, list[int]]:
    kin = [first, *(each for each in follow_on if same_error(first, each))]
    ranks = rank_table.ranks_of(origin for each in kin for origin in each.origins)
    who = rank_table.placed(first.origin)
    if who.rank is not None:
        return who, ranks
    # A line with no prefix belongs to the rank that something else reports for the same fault.
    roots = [each for each in follow_on if each.is_root and _is_beside(who, each.origin)]
    echoed = echoing(follow_on, rank_table)
    same = [rank_table.placed(o) for each in kin for o in each.origins if _is_beside(who, o)]
    candidates = [each.origin for each in roots if same_error(first, each)]
    candidates = candidates or [each for each in same if each.rank is not None]
    # If an unprefixed peer failed too, the launcher may have seen that one first.
    rivals = (e for e in follow_on if e.frames and e.kind != "exit" and not same_error(first, e))
    if not candidates and all(rank_table.ranks_of(each.origins) for each in rivals):
        deaths = ("exit", "abort")
        candidates = [e.origin for e in roots if e.kind in deaths and e.origin.rank not in echoed]
    if len({each.rank for each in candidates}) == 1:
        who = rank_table.placed(candidates[0])
    elif not candidates and echoed and len(silent := rank_table.everyone() - set(echoed)) == 1:
        who = rank_table.placed(who._replace(rank=silent.pop()))
    return who, sorted({*ranks, *([] if who.rank is None else [who.rank])})


def _is_beside(one: Origin, other: Origin) -> bool:
    pairs = (one.task, other.task), (one.local_rank, other.local_rank)
    return all(a is None or b is None or a == b for a, b in pairs)


def _absent(events: list[Event], rank_table: RankTable) -> tuple[list[int], str]:
    """The ranks that the others waited for, and how the log shows it."""
    if behind := rank_table.behind():
        return behind, f"The log shows that {format_ranks(behind)} never entered the collective."
    waiting = echoing(events, rank_table)
    silent = sorted(rank_table.everyone() - set(waiting))
    groups: dict[tuple[int, str], list[int]] = {}
    for rank, work in sorted(rank_table.stuck_in.items()):
        groups.setdefault(work, []).append(rank)
    ordered = sorted(groups.items(), key=lambda each: len(each[1]))
    if len(groups) > 1 and not silent:
        places = (
            f"{format_ranks(ranks)} in {what} (number {n})" for (n, what), ranks in ordered[:4]
        )
        is_odd = len(groups) == 2 and len(ordered[0][1]) < len(ordered[1][1])
        clue = f"The ranks wait in different collectives: {'; '.join(places)}."
        return ordered[0][1] if is_odd else [], clue
    if not waiting:
        return [], "The log does not say which ranks waited."
    seen = f"{format_ranks(waiting).capitalize()} waited"
    # The launcher stops the rest at the first timeout, so silence tells only if it is rare.
    if silent and len(silent) <= len(waiting):
        return silent, f"{seen}, and {format_ranks(silent)} did not: look there first."
    return [], f"{seen}; the log does not single out the rank that was absent."


def _named(who: Origin) -> str:
    host = f" ({who.host})" if who.host else ""
    if who.rank is not None:
        return f"rank {who.rank}{host}"
    if who.local_rank is not None:
        return f"local rank {who.local_rank}{host}"
    if who.task is not None:
        return f"task {who.task}{host}"
    return f"a rank that the log does not name{host}"


def format_ranks(ranks: Sequence[int]) -> str:
    """As in "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [f"{a}{'-' if b > a + 1 else ', '}{b}" if b > a else str(a) for a, b in runs[:12]]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}{', ...' * (len(runs) > 12)}"
