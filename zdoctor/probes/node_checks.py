"""Checks of each node by itself and against the others, before any collective."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from zdoctor.launch.outcome import Failure, Outcome
from zdoctor.model.environment import Fact
from zdoctor.model.probe import ProbeCheck, named_hosts, named_ranks
from zdoctor.probes.cluster import Cluster
from zdoctor.probes.members import Member, Rank

# These and the packages in use must match. Other differences are reported but do not fail.
_MUST_MATCH = ("zdoctor", "torch")
_START_S, _STORAGE_S = 300.0, 90.0
Members = Mapping[int, Member]


def ranks_of(processes: Collection[int], ranks: Sequence[Rank]) -> tuple[int, ...]:
    return tuple(number for number, rank in enumerate(ranks) if rank.process in processes)


def _hosts(processes: Iterable[int], members: Members) -> str:
    return named_hosts([members[number].host for number in processes])


def arrival(members: Members, ranks: Sequence[Rank], size: int) -> ProbeCheck:
    """Check that every process has connected to the first, and can take part."""
    hosts, said = {member.host for member in members.values()}, []
    blamed = absent = {*range(size)} - members.keys()
    if absent:
        missing = ranks_of(absent, ranks)
        said.append(f"{named_ranks(missing)} never arrived, or cannot reach rank 0's host")
        if len(hosts) == 1 and len({ranks[rank].host or rank for rank in missing} - hosts) > 1:
            if all(ranks[rank].host for rank in missing):
                blamed = {*members}
            said.append("no other node did, so the fault is likely with that host or its address")
    if failed := [number for number, member in members.items() if member.error]:
        said.append(f"{_hosts(failed, members)} cannot take part: {members[failed[0]].error}")
    if said:
        return ProbeCheck("arrival", "fail", "; ".join(said), ranks_of({*blamed, *failed}, ranks))
    detail = f"{len(ranks)} ranks connected, on {len(hosts)} host{'s' * (len(hosts) > 1)}"
    return ProbeCheck("arrival", "pass", detail)


def gpus(members: Members, ranks: Sequence[Rank], asked: int | None) -> ProbeCheck | None:
    """Check that every node sees the GPUs that it should. Return None if it should have none."""
    seen, expected = (
        defaultdict[str, set[object]](set),
        defaultdict[str, list[tuple[int, str]]](list),
    )
    for member in members.values():
        seen[member.host] |= {gpu.uuid or index for index, gpu in enumerate(member.gpus)}
        expected[member.host].append(member.expected_gpus)
    most = max(map(len, seen.values()), default=0)
    reasons = {host: max(each) for host, each in expected.items()}
    if not most and not any(count for count, _ in reasons.values()):
        return None
    short = [n for n, m in members.items() if not m.gpus or len(seen[m.host]) < reasons[m.host][0]]
    if not short and asked and len(ranks) != asked:
        short = [number for number, member in members.items() if len(seen[member.host]) < most]
        detail = f"--gpus is {asked}, but {len(ranks)} can be used"
        return ProbeCheck("gpus", "fail", detail, ranks_of(short, ranks))
    if not short:
        used = sum(rank.gpu is not None for rank in ranks)
        total = sum(map(len, seen.values()))
        share = f"all {total}" if used == total else f"only {used} of the {total}"
        return ProbeCheck("gpus", "pass", f"the probe uses {share} GPUs that it can see")
    first = members[short[0]]
    found = f"only {len(seen[first.host])}" if first.gpus else f"no GPU ({first.why_no_gpu})"
    why = reasons[first.host][1] or "other nodes have GPUs"
    detail = f"{why}, but on {_hosts(short, members)} torch sees {found}"
    detail += "; to test only the engines, on CPU ranks, pass --cpu N" * (not most)
    return ProbeCheck("gpus", "fail", detail, ranks_of(short, ranks))


def versions(members: Members, ranks: Sequence[Rank], used: Collection[str]) -> ProbeCheck:
    """Check that all ranks have the same versions of the packages that matter.

    `used` names the packages that this probe's runs import.
    """
    known = {number: each.versions for number, each in sorted(members.items()) if each.versions}
    differences, blamed = [], set[int]()
    for name in dict.fromkeys(name for each in known.values() for name in each):
        found = {number: each.get(name, "missing") for number, each in known.items()}
        [(most_common, _)] = Counter(found.values()).most_common(1)
        if outliers := [number for number in found if found[number] != most_common]:
            where = f"{named_ranks(ranks_of({*outliers}, ranks))} ({_hosts(outliers, members)})"
            others = " or ".join(dict.fromkeys(found[number] for number in outliers))
            differences.append(f"{name} is {others} on {where} and {most_common} elsewhere")
            blamed.update(outliers if name in (*_MUST_MATCH, *used) else ())
    if blamed:
        return ProbeCheck("versions", "fail", "; ".join(differences), ranks_of(blamed, ranks))
    same = "all ranks have the same versions"
    if differences:
        same += f" of the packages that ran, although {'; '.join(differences)}"
    return ProbeCheck("versions", "pass", same)


def facts(members: Members) -> list[Fact]:
    """Return what `zdoctor env` says on the nodes. What several of them say is listed once."""
    hosts = defaultdict[Fact, dict[str, None]](dict)
    firsts = {member.host: number for number, member in sorted(members.items(), reverse=True)}
    for number, member in sorted(members.items()):
        for fact in (Fact(**given) for given in member.facts):
            if fact.severity or firsts[member.host] == number:
                hosts[fact][member.host] = None
    if len(firsts) == 1:
        return [*hosts]
    return [replace(e, text=f"on {named_hosts([*on])}, {e.text}") for e, on in hosts.items()]


def machine(members: Members, ranks: Sequence[Rank], is_time_cut: bool) -> ProbeCheck:
    """Check that `zdoctor env` has finished on every node, and reports no error."""
    name, errors = "machine", [fact.text for fact in facts(members) if fact.severity == "error"]
    blamed = {n for n, m in members.items() if any(e["severity"] == "error" for e in m.facts)}
    if silent := [n for n, member in members.items() if not (member.is_complete or member.error)]:
        detail = f"{_hosts(silent, members)} connected, but its GPUs or its disk did not answer"
        if is_time_cut and not errors:
            return ProbeCheck(name, "unknown", f"{detail} within the time limit")
        errors.append(detail)
    if errors:
        more = [f"and {len(errors) - 5} more"] * (len(errors) > 5)
        detail = "; ".join([*errors[:5], *more])
        return ProbeCheck(name, "fail", detail, ranks_of({*blamed, *silent}, ranks))
    return ProbeCheck(name, "pass", "zdoctor env finds no error")


def devices(cluster: Cluster) -> tuple[Outcome, list[int]]:
    """Test each rank's device. Return the outcome, and the ranks of the nodes that finished.

    This is the first task, so it also shows a node that hangs in its imports.
    """
    ranks, started = cluster.present, time.monotonic()
    limit_s = min(_START_S, cluster.supervisor.time_left_s / 2)
    outcome = cluster.run("devices", [(ranks, {"task": "device"})], until=lambda: started + limit_s)
    done = {event["rank"] for event in outcome.of_kind("done")}
    if late := tuple(rank for rank in ranks if rank not in done):
        outcome.failure = outcome.failure or outcome.first_failure()
        phase, log = outcome.last_phases()[late[0]], outcome.logs[late[0]]
        where = "the imports" if phase == "start-up" else f"{phase} (log: {log})"
        detail = f"after {limit_s:.0f} s, {named_ranks(late)} had not got past {where}"
        # If the others took a large part of the time, more of it might have been enough.
        last = max((event["time"] for event in outcome.of_kind("done")), default=started + limit_s)
        may_be_slow = limit_s < _START_S and last - started > limit_s / 2
        failure = outcome.failure or Failure(detail, hit_time_limit=may_be_slow)
        outcome.failure = replace(failure, ranks=late)
    broken = cluster.by_host(late)
    return outcome, [rank for rank in ranks if cluster.ranks[rank].host not in broken]


def storage(cluster: Cluster, ranks: list[int]) -> ProbeCheck:
    """Check that the processes of `ranks` see the files that each other write."""
    name, folder = "storage", cluster.storage.parent
    firsts = sorted({cluster.ranks[rank].process: rank for rank in reversed(ranks)}.values())
    limit_s = min(_STORAGE_S, cluster.supervisor.time_left_s / 4)
    command = {"task": "storage", "processes": len(firsts), "wait_s": limit_s * 0.75}

    def visit(action: str) -> Outcome:
        until = time.monotonic() + limit_s
        return cluster.run(name, [(firsts, {**command, "action": action})], until=lambda: until)

    marked, counted, _ = map(visit, ("mark", "count", "remove"))
    seen = {event["rank"]: event["seen"] for event in counted.of_kind("storage")}
    if not seen:
        return ProbeCheck(name, "unknown", "the time limit passed before this check could run")
    most, unwritable = max(seen.values()), marked.of_kind("unwritable")
    # If no two share the folder, rank 0's is the one that counts.
    odd = {rank for rank in firsts if seen.get(rank, -1) < most or (most < 2 and rank != firsts[0])}
    odd |= {event["rank"] for event in unwritable}
    if not odd:
        return ProbeCheck(
            name, "pass", f"every rank sees the files that the others write to {folder}"
        )
    blamed = ranks_of({cluster.ranks[rank].process for rank in odd}, cluster.ranks)
    what = f"cannot see the files that the others write to {folder}"
    if unwritable:
        what = f"cannot write to {folder} ({unwritable[0]['message']})"
    elif not odd & seen.keys():
        what = f"got no answer from {folder} within {limit_s:.0f} s"
    detail = (
        f"{named_ranks(blamed)} {what}; set --checkpoint-dir to a directory that all nodes share"
    )
    return ProbeCheck(name, "fail", detail, blamed)
