"""Run a probe under torchrun or srun.

The ranks rendezvous, rank 0 coordinates the probe, and every rank receives its report.
"""

from __future__ import annotations

import math
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from importlib import import_module

from zdoctor.launch import coordinator
from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.placement import Placement
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.environment import EnvironmentReport, Fact
from zdoctor.model.errors import UsageError
from zdoctor.model.probe import ProbeCheck, ProbeResult, named_ranks

_RENDEZVOUS_TIMEOUT_S = 120.0
_HANDSHAKE_TIMEOUT_S = 20.0
# Time that rank 0 reserves between the rendezvous and the time limit.
_MARGIN_S = 2.0
# How long the other ranks wait for the report after the time limit.
_GRACE_S = 30.0
# These and the packages in use must match. Other differences are reported but do not fail.
_MUST_MATCH = ("zdoctor", "torch", "device")


def gather(
    supervisor: Supervisor, placement: Placement, deadline: float
) -> coordinator.Coordinator:
    """On rank 0, wait for the other ranks to connect and return the coordinator."""
    peers = coordinator.Coordinator(placement)
    _rendezvous(supervisor, placement, peers.join_token, deadline - _MARGIN_S)
    peers.accept_peers(min(time.monotonic() + _HANDSHAKE_TIMEOUT_S, deadline))
    return peers


def follow(
    supervisor: Supervisor,
    placement: Placement,
    kind: str,
    inspect: Callable[[], EnvironmentReport],
    deadline: float,
) -> ProbeResult | str:
    """On any other rank, run rank 0's commands and return its report, or why there is none."""
    address = f"{placement.address}:{placement.port}"
    tokens = _rendezvous(supervisor, placement, None, deadline).of_kind("join_token")
    if not tokens:
        return (
            f"rank 0 never arrived at {address}, or cannot be reached from {socket.gethostname()}"
        )
    handshake = {**describe(inspect(), kind), "logs": str(supervisor.log_dir)}
    try:
        connection = coordinator.join(placement, tokens[0]["text"], handshake)
    except OSError as error:
        return f"rank 0 has exited, or cannot be reached at {placement.address}: {error}"
    last = coordinator.follow(connection, supervisor.workers, placement, deadline + _GRACE_S)
    connection.close()
    if last is None:
        return "rank 0 was lost before it sent its report"
    if "usage_error" in last:
        raise UsageError(last["usage_error"])
    return ProbeResult.from_dict(last["report"])


def describe(found: EnvironmentReport, kind: str) -> Event:
    """Return this rank's handshake: its host name, package versions and environment facts."""
    drivers = [fact.text.partition(",")[0] for fact in found.facts if fact.topic == "driver"]
    versions = {**found.versions, "zdoctor": import_module("zdoctor").__version__, "device": kind}
    versions.update({"driver": drivers[0]} if drivers else {})
    facts = [asdict(fact) for fact in found.facts]
    return {"host": socket.gethostname(), "versions": versions, "facts": facts}


def has_several_hosts(peers: coordinator.Coordinator) -> bool:
    return any(each["host"] != socket.gethostname() for each in peers.handshakes.values())


def arrival(peers: coordinator.Coordinator, handshakes: dict[int, Event]) -> ProbeCheck:
    """Check that every rank connected to rank 0."""
    if absent := tuple(peers.absent):
        detail = f"{named_ranks(absent)} never arrived, or cannot reach rank 0's host"
        return ProbeCheck("arrival", "fail", detail, absent)
    hosts = {each["host"] for each in handshakes.values()}
    detail = f"{len(handshakes)} ranks connected, on {len(hosts)} host{'s' * (len(hosts) > 1)}"
    return ProbeCheck("arrival", "pass", detail)


def versions(handshakes: dict[int, Event], used: Collection[str]) -> ProbeCheck:
    """Check that all ranks have the same versions of the packages that matter.

    `used` names the packages that this probe's runs import.
    """
    names = dict.fromkeys(name for each in handshakes.values() for name in each["versions"])
    differences, blamed = [], set[int]()
    for name in names:
        found = {rank: each["versions"].get(name, "missing") for rank, each in handshakes.items()}
        [(most_common, _)] = Counter(found.values()).most_common(1)
        if outliers := sorted(rank for rank in found if found[rank] != most_common):
            where = f"{named_ranks(outliers)} ({handshakes[outliers[0]]['host']})"
            others = " or ".join(dict.fromkeys(found[rank] for rank in outliers))
            differences.append(f"{name} is {others} on {where} and {most_common} elsewhere")
            blamed.update(outliers if name in (*_MUST_MATCH, *used) else ())
    if blamed:
        return ProbeCheck("versions", "fail", "; ".join(differences), tuple(sorted(blamed)))
    same = "all ranks have the same versions"
    if differences:
        same += f" of the packages that ran, although {'; '.join(differences)}"
    return ProbeCheck("versions", "pass", same)


def all_facts(handshakes: dict[int, Event]) -> list[Fact]:
    """Return the environment facts of each host's first rank, plus other ranks' problems."""
    first_ranks = {each["host"]: rank for rank, each in sorted(handshakes.items(), reverse=True)}
    facts = []
    for rank, each in sorted(handshakes.items()):
        for fact in (Fact(**given) for given in each["facts"]):
            if fact.severity or rank in first_ranks.values():
                text = f"on {each['host']}, {fact.text}" if len(first_ranks) > 1 else fact.text
                facts.append(replace(fact, text=text))
    return list(dict.fromkeys(facts))


def _rendezvous(
    supervisor: Supervisor, placement: Placement, join_token: str | None, deadline: float
) -> Outcome:
    """Publish `join_token` on rank 0, or fetch it on another rank, where it is None."""
    until = None if deadline == math.inf else time.time() + deadline - time.monotonic()
    arguments = {"join_token": join_token, "timeout_s": _RENDEZVOUS_TIMEOUT_S, "until": until}
    task = "zdoctor.probes.worker.rendezvous:share_join_token"
    return supervisor.run("rendezvous", task, arguments, placement.world_size)
