"""Test the collectives between the nodes, and name the nodes that break them or slow them down."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.model.probe import ProbeCheck, named_hosts
from zdoctor.probes import hardware, transport
from zdoctor.probes.cluster import Cluster
from zdoctor.probes.pairing import Pair, Search
from zdoctor.probes.progress import Progress

# How long all ranks together, and a pair of nodes, get to start NCCL and finish. Under --timeout,
# each gets a share of the time that is left, so that the search for the cause has time too.
_ALL_S, _PAIR_S, _LEAST_S, _TIME_SHARE = 120.0, 60.0, 5.0, 0.2
# Once a pair has finished, the others get this many times as long, or else `_PATIENCE_S`.
_PATIENCE_FACTOR, _PATIENCE_S = 5, 15.0
# A pair is slow below this share of the usual bandwidth. CPU ranks compete for their cores.
SLOW_SHARE = {"cuda": 0.6, "cpu": 0.2}
_NAME = "nodes"


@dataclass
class LinkTest:
    """The tests of the network between `ranks`. `least_rate` is in bytes per second."""

    cluster: Cluster
    ranks: list[int]
    kind: str
    least_rate: float
    progress: Progress
    notes: list[str]
    _transports: list[Event] = field(default_factory=list)
    # Why each group that failed did so.
    _causes: dict[tuple[str, ...], str] = field(default_factory=dict)
    _pair_s: float = _PAIR_S
    _rounds: int = 0

    def run(self) -> tuple[list[ProbeCheck], bool]:
        """Return the checks, and whether training on these ranks can be expected to finish."""
        supervisor, hosts = self.cluster.supervisor, self.cluster.by_host(self.ranks)
        supervisor.silence_s = limit_s = self._limit(_ALL_S)
        supervisor.patience_s = limit_s
        command = {"task": "group", "members": self.ranks}
        whole = self.cluster.run("collectives", [(self.ranks, command)])
        self._transports += whole.of_kind("transport")
        per_host = min(map(len, hosts.values())) if len(hosts) > 1 else None
        check = hardware.collectives(whole, len(self.ranks), self.least_rate, per_host, self.notes)
        has_fault = check.status == "fail"
        nodes = self._find_nodes(hosts, has_fault) if len(hosts) > 1 + (not has_fault) else None
        is_blamed = bool(nodes and nodes.status == "fail")
        if nodes and nodes.ranks and has_fault:
            # The rank that notices a fault is seldom the one that has it.
            check = replace(check, ranks=nodes.ranks)
        elif whole.failure and not whole.first_failure() and limit_s < _ALL_S and not is_blamed:
            detail = f"{check.detail}. It may only have needed a longer --timeout"
            check = replace(check, status="unknown", detail=detail)
        checks = [check, *filter(None, [nodes])]
        if self.kind == "cuda" and len(hosts) > 1:
            checks.append(transport.check(self._transports, self.notes))
        return checks, not whole.failure and not is_blamed

    def _limit(self, most_s: float) -> float:
        return min(most_s, max(self.cluster.supervisor.time_left_s * _TIME_SHARE, _LEAST_S))

    def _find_nodes(self, hosts: dict[str, list[int]], has_fault: bool) -> ProbeCheck:
        alone: dict[str, str] = {}
        if has_fault:
            self.progress.log("The collectives failed; testing each node by itself.")
            rates = self._measure({(host,): ranks for host, ranks in hosts.items()}) or []
            alone = {h: self._causes[h,] for h, rate in zip(hosts, rates, strict=False) if not rate}
        sound = [host for host in hosts if host not in alone]
        # Bandwidths can be compared only between pairs that have the same number of the same GPUs.
        width = min((len(hosts[host]) for host in sound), default=0)
        models = {getattr(self.cluster.ranks[rank].gpu, "name", "") for rank in self.ranks}
        search = Search(SLOW_SHARE[self.kind] * (len(models) == 1), self.least_rate)

        def measure(pairs: list[Pair]) -> list[float] | None:
            self.progress.log(f"Testing the nodes in pairs, round {search.rounds + 1}.")
            return self._measure({e: hosts[e[0]][:width] + hosts[e[1]][:width] for e in pairs})

        if len(sound) > 2:
            search.run(sound, measure, has_fault and not alone)
        return verdict(search, hosts, alone, self._causes, has_fault)

    def _measure(self, groups: dict[tuple[str, ...], list[int]]) -> list[float] | None:
        """Test the groups at the same time. Return each one's bandwidth, or 0 if it failed."""
        if self.cluster.supervisor.time_left_s < _LEAST_S:
            return None
        started, limit_s = time.monotonic(), self._limit(self._pair_s)
        group_of = {rank: hosts for hosts, ranks in groups.items() for rank in ranks}
        waiting = {hosts: {*ranks} for hosts, ranks in groups.items()}
        outcomes = {hosts: Outcome([]) for hosts in groups}

        def on_event(event: Event) -> None:
            nonlocal limit_s
            if event["kind"] == "started" or (hosts := group_of.get(event["rank"])) not in waiting:
                return
            outcomes[hosts].events.append(event)
            if event["kind"] == "collectives":
                waiting[hosts].discard(event["rank"])
            if not waiting[hosts] and len(hosts) > 1:
                patience_s = max(_PATIENCE_FACTOR * (time.monotonic() - started), _PATIENCE_S)
                self._pair_s = min(self._pair_s, patience_s)
                limit_s = min(limit_s, patience_s)
            if not waiting[hosts] or event["kind"] in ("error", "exit"):
                del waiting[hosts]

        self._rounds += 1
        commands = [(ranks, {"task": "group", "members": ranks}) for ranks in groups.values()]
        outcome = self.cluster.run(
            f"nodes-{self._rounds}", commands, on_event, lambda: started + limit_s * bool(waiting)
        )
        self._transports += outcome.of_kind("transport")
        return [
            self._rate(hosts, ranks, replace(outcomes[hosts], logs=outcome.logs), limit_s)
            for hosts, ranks in groups.items()
        ]

    def _rate(
        self, hosts: tuple[str, ...], ranks: list[int], run: Outcome, limit_s: float
    ) -> float:
        results = run.of_kind("collectives")
        if wrong := [name for each in results for name in each["wrong"]]:
            self._causes[hosts] = f"{wrong[0]} returned a wrong result"
        elif len(results) == len(ranks):
            # A single rank sends nothing.
            return float(min(each["bytes_per_s"] for each in results)) or 1.0
        elif failure := run.first_failure():
            self._causes[hosts] = failure.detail
        else:
            phase, log = run.last_phases()[ranks[0]], run.logs[ranks[0]]
            self._causes[hosts] = f"no result within {limit_s:.0f} s, during {phase} (log: {log})"
        return 0.0


def verdict(
    search: Search,
    hosts: dict[str, list[int]],
    alone: dict[str, str],
    causes: dict[tuple[str, ...], str],
    has_fault: bool,
) -> ProbeCheck:
    """Turn a search into the `nodes` check. `alone` has the nodes that fail by themselves."""
    said = []
    if alone:
        first = next(iter(alone))
        said.append(f"the test fails on {named_hosts([*alone])} with no other node: {alone[first]}")
    tested = {host: [pair for pair in search.rates if host in pair] for host in search.bad}
    slow = [host for host in hosts if host in tested and all(map(search.rates.get, tested[host]))]
    if broken := [host for host in hosts if host in tested and host not in slow]:
        pair = next(each for each in tested[broken[0]] if each in causes)
        failed = f"{named_hosts(broken)} failed with nodes that work with others"
        said.append(f"{failed} ({_describe([pair], search, causes)})")
    if slow:
        best = max(min(search.rates[pair] for pair in tested[host]) for host in slow)
        said.append(
            f"all_reduce with {named_hosts(slow)} is slow: {_speed(best)}, against "
            f"{_speed(search.usual_rate)} between other nodes"
        )
    if said:
        blamed = (rank for host in (*alone, *broken, *slow) for rank in hosts[host])
        advice = "`dcgmi diag -r 3` and nccl-tests go deeper"
        return ProbeCheck(_NAME, "fail", "; ".join([*said, advice]), tuple(sorted(blamed)))
    return _without_blame(search, len(hosts), causes, has_fault)


def _without_blame(
    search: Search, count: int, causes: dict[tuple[str, ...], str], has_fault: bool
) -> ProbeCheck:
    odd = _describe(search.unexplained, search, causes)
    if search.is_out_of_time:
        detail = "the time limit passed before every node was tested"
        return ProbeCheck(_NAME, "unknown", f"{detail} ({odd})" if odd else detail)
    if not search.rates:
        detail = "each node works by itself, and it takes a third to tell which of two is at fault"
        return ProbeCheck(_NAME, "unknown", detail)
    if len(search.unexplained) == len(search.rates):
        detail = (
            f"no pair of nodes passes ({odd}), so look at what they have in common: the network, "
            "a firewall, or NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
        )
        return ProbeCheck(_NAME, "fail", detail)
    if odd and (has_fault or not all(map(search.rates.get, search.unexplained))):
        detail = f"the fault is between nodes that each work with others ({odd})"
        return ProbeCheck(_NAME, "fail" if has_fault else "unknown", detail)
    tested = f"{len(search.rates)} pairs of the {count} nodes"
    if has_fault:
        return ProbeCheck(_NAME, "unknown", f"{tested} pass, so no node could be blamed")
    rates = f"{_speed(min(search.rates.values()))} to {_speed(max(search.rates.values()))}"
    return ProbeCheck(_NAME, "pass", f"{tested} reach {rates}, and no node is slower than the rest")


def _describe(pairs: Sequence[Pair], search: Search, causes: dict[tuple[str, ...], str]) -> str:
    """Say what went wrong in the first of the pairs."""
    if not pairs:
        return ""
    what = causes.get(pairs[0]) or f"only {_speed(search.rates[pairs[0]])}"
    return f"{' and '.join(pairs[0])}: {what}" + f"; {len(pairs) - 1} more pairs" * (len(pairs) > 1)


def _speed(rate: float) -> str:
    return f"{rate / 1e9:.3g} GB/s"
