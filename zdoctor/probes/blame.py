"""Name the hosts and the GPUs of each failure, and choose the nodes to exclude."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from zdoctor.model.probe import ProbeCheck, ProbeResult, named_hosts, shortened
from zdoctor.probes.members import Rank

# A failure of one of these lies with the node itself.
_OF_THE_NODE = ("arrival", "gpus", "machine", "arithmetic", "gpu-memory", "nodes")
# These show that nodes differ. If those that are blamed are few, the fault is theirs.
_OF_THE_FEW = ("versions", "storage", "transport", "ops")


def locate(result: ProbeResult, ranks: Sequence[Rank], is_scheduled: bool) -> ProbeResult:
    """`is_scheduled` says that SLURM chose the nodes, so that even a single one can be excluded."""
    hosts = dict.fromkeys(rank.host or f"?{rank.process}" for rank in ranks)

    def located(check: ProbeCheck) -> ProbeCheck:
        blamed = [ranks[number] for number in check.ranks if number < len(ranks)]
        on = tuple(dict.fromkeys(rank.host for rank in blamed if rank.host))
        gpus = tuple(dict.fromkeys(rank.gpu.uuid for rank in blamed if rank.gpu and rank.gpu.uuid))
        if check.status == "pass" or not on:
            return check
        place = ": ".join(filter(None, (named_hosts(on), shortened(gpus, 2))))
        is_named = not gpus and (len(hosts) == 1 or place in check.detail)
        detail = check.detail if is_named else f"{check.detail} [{place}]"
        return replace(check, detail=detail, hosts=on, gpus=gpus)

    checks = [*map(located, result.checks)]
    runs = [replace(run, checks=[*map(located, run.checks)]) for run in result.runs]
    excluded = set[str]()
    for check in (each for each in checks if each.status == "fail"):
        is_few = 2 * len(check.hosts) < len(hosts)
        is_some = len(check.hosts) < len(hosts) or (len(hosts) == 1 and is_scheduled)
        if (check.name in _OF_THE_NODE and is_some) or (check.name in _OF_THE_FEW and is_few):
            excluded.update(check.hosts)
    for finished in (run.checks[0] for run in runs if run.checks and not excluded):
        # Rank 0 does more than the others, so its failure need not be its node's.
        if finished.status == "fail" and len(finished.hosts) == 1 and 0 not in finished.ranks:
            excluded.update({*finished.hosts} - {ranks[0].host})
    return replace(result, checks=checks, runs=runs, exclude=[e for e in hosts if e in excluded])
