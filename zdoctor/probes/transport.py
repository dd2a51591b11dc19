"""Which transport the collectives use, how fast its link is, and whether it is the right one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from zdoctor.environment import gpus, infiniband
from zdoctor.launch.events import Event
from zdoctor.model.probe import ProbeCheck

_SOCKET = "Socket"
_INSIDE = {"P2P": "P2P", "SHM": "shared memory", "direct shared": "shared memory"}


class Transport(NamedTuple):
    """What one rank uses, and what its node has. Rates are in GB/s in one direction."""

    library: str
    # Between nodes: "IB", "Socket", or the name of a plugin. Empty if NCCL's log does not say.
    network: str
    # The rate of each port or interface that this network may use.
    network_rates: list[float]
    interfaces: list[str]
    # Between the GPUs of a node: what NCCL chose, and the link that the GPU has.
    inside: tuple[str, ...] = ()
    link: tuple[str, float] | None = None
    # The link layers of the node's active RDMA ports: "InfiniBand", or "Ethernet" for RoCE.
    rdma: tuple[str, ...] = ()
    # The variable with which the user has asked for sockets.
    forced_by: str = ""


def nccl_variables(logs: Path) -> dict[str, str]:
    """Return the variables that make NCCL write its choices to a file for each process."""
    file = str(logs.absolute() / "nccl.%p.log")
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV", "NCCL_DEBUG_FILE": file}


def of_gloo(environment: Mapping[str, str]) -> Transport:
    names = environment.get("GLOO_SOCKET_IFNAME", "").split(",")[:1]
    return Transport("gloo", _SOCKET, _interface_rates(names), names)


def of_nccl(log: str, environment: Mapping[str, str], uuid: str) -> Transport:
    network = next(iter(re.findall(r"NCCL INFO Using network (.+)", log)), "").strip()
    ports = [port for port in infiniband.ports() if port.is_active]
    if network == _SOCKET:
        listed = " ".join(re.findall(r"NET/Socket ?: Using(.*)", log))
        names = [*dict.fromkeys(re.findall(r"\[\d+\]([^:\s]+):", listed))][:16]
        rates = _interface_rates(names)
    else:
        listed = " ".join(re.findall(r"NET/IB\w* ?: Using(.*)", log))
        names = [*dict.fromkeys(re.findall(r"\[\d+\]([^:\s]+):\d+/", listed))][:16]
        rates = [port.gigabits / 8 for port in ports if port.device in names]
    inside = (_INSIDE[each] for each in re.findall(f" via ({'|'.join(_INSIDE)})", log))
    # NCCL also reads its variables from /etc/nccl.conf, and logs those that it has used.
    settings = dict(re.findall(r"(NCCL_\w+) set by environment to (\w+)", log)) | dict(environment)
    forcing = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "socket"}
    forced = (f"{k}={settings[k]}" for k, v in forcing.items() if settings.get(k, "").lower() == v)
    return Transport(
        "NCCL",
        network,
        rates,
        names,
        tuple(dict.fromkeys(inside)),
        gpus.link_gigabytes(uuid),
        tuple({port.link_layer for port in infiniband.ports_to_other_hosts()}),
        next(forced, ""),
    )


def _interface_rates(names: list[str]) -> list[float]:
    found = psutil.net_if_stats()
    return [found[name].speed / 8000 for name in names if name in found and found[name].speed > 0]


def describe(event: Event, has_several_hosts: bool) -> str:
    """Say in a few words what one rank's collectives go over."""
    inside = " and ".join(event["inside"])
    if not has_several_hosts:
        return f"{event['library']} over {inside}" if inside else str(event["library"])
    network = event["network"].replace(_SOCKET, "TCP sockets") or "a network that it did not log"
    names = f" ({', '.join(event['interfaces'])})" * any(event["interfaces"])
    return f"{event['library']} over {network}{names}" + f", and {inside} inside a node" * bool(
        inside
    )


def link_rate(event: Event, ranks_per_host: int | None) -> tuple[str, float] | None:
    """Return the link that limits an all-reduce, and its rate. None ranks means a single host."""
    if ranks_per_host is None:
        return (event["link"][0], event["link"][1]) if event["link"] else None
    # Each rank sends through one port, and NCCL uses only the fastest kind.
    rates = sorted(event["network_rates"], reverse=True)[:ranks_per_host]
    total = sum(rate for rate in rates if rate == rates[0])
    return ("network", total) if total else None


def check(events: list[Event], notes: list[str]) -> ProbeCheck:
    """Check the network that NCCL chose between nodes. Warnings are appended to `notes`."""
    name, by_rank = "transport", {each["rank"]: each for each in events if each["network"]}
    if not by_rank:
        return ProbeCheck(name, "unknown", "NCCL did not log which network it chose")
    on_sockets = [each for each in by_rank.values() if each["network"] == _SOCKET]
    fallen = [e["rank"] for e in on_sockets if "InfiniBand" in e["rdma"] and not e["forced_by"]]
    if fallen:
        detail = (
            "NCCL fell back to TCP sockets although InfiniBand is active, which is many times "
            "slower; see the lines with NET/IB in the nccl.*.log files. It needs libibverbs, "
            "/dev/infiniband and a matching NCCL_IB_HCA. To use sockets, set NCCL_IB_DISABLE=1"
        )
        return ProbeCheck(name, "fail", detail, tuple(sorted(fallen)))
    [(usual, _)] = Counter(each["network"] for each in by_rank.values()).most_common(1)
    if others := sorted(rank for rank, each in by_rank.items() if each["network"] != usual):
        chosen = by_rank[others[0]]["network"]
        detail = f"NCCL chose the network {chosen} on some nodes and {usual} on the others"
        return ProbeCheck(name, "fail", detail, tuple(others))
    if unused := next((each for each in on_sockets if each["rdma"]), None):
        why = f"{unused['forced_by']} is set" if unused["forced_by"] else "NCCL found no use for it"
        notes.append(f"Warning: the nodes have an active RDMA port, but {why}, so it uses sockets.")
    return ProbeCheck(name, "pass", f"every node uses {describe(by_rank[min(by_rank)], True)}")
