"""Report on the InfiniBand and other RDMA ports in sysfs, and on what NCCL needs to use them."""

from __future__ import annotations

import os
import re
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zdoctor.model.environment import Fact, gibibytes

_SYSFS = Path("/sys/class/infiniband")
_DEVICE_FILES = Path("/dev/infiniband")
_PROCESS = Path("/proc/self")
_TOPIC = "InfiniBand"
_SOCKETS = "between nodes, NCCL will fall back to TCP sockets, which are much slower"
# The usual defaults are 64 KiB to 64 MiB, or else an eighth of the host's memory, which is enough.
_LOW_MEMLOCK_BYTES = 1 << 30
_CAP_IPC_LOCK = 1 << 14


class Port(NamedTuple):
    """One port of an RDMA adapter."""

    device: str
    number: int
    is_active: bool
    # "InfiniBand", "Ethernet" for RoCE, or "Unknown", as for AWS's EFA.
    link_layer: str
    # Per second, or 0 if unknown. It means nothing on a port that is not active.
    gigabits: float


def ports() -> list[Port]:
    """Return every RDMA port of this machine, whether or not it is active."""
    found = []
    for folder in _SYSFS.glob("*/ports/[0-9]*"):
        rate = re.match(r"\d+(\.\d+)?", _read(folder / "rate"))
        found.append(
            Port(
                folder.parent.parent.name,
                int(folder.name),
                _state(folder) == "ACTIVE",
                _read(folder / "link_layer") or "Unknown",
                float(rate[0]) if rate else 0.0,
            )
        )
    # By length first, so that mlx5_10 follows mlx5_9.
    return sorted(found, key=lambda port: (len(port.device), port))


def ports_to_other_hosts() -> list[Port]:
    """Return the active ports, less those that need not lead out of this machine.

    An HGX B200 manages its NVSwitches through InfiniBand ports, with a subnet manager of its own.
    So an adapter on which a subnet manager runs is left out. A real network has one such adapter,
    and the other hosts still show that it is there.
    """
    active = [port for port in ports() if port.is_active]
    managing = {_adapter(port) for port in active if _runs_subnet_manager(port)}
    return [port for port in active if _adapter(port) not in managing]


def _adapter(port: Port) -> str:
    """Return the path of the port's PCI device, without the function that follows the dot."""
    return re.sub(r"\.\d$", "", str((_SYSFS / port.device / "device").resolve()))


def _runs_subnet_manager(port: Port) -> bool:
    folder = _SYSFS / port.device / "ports" / str(port.number)
    return _read(folder / "lid") == _read(folder / "sm_lid") not in ("", "0x0")


def facts() -> Iterator[Fact]:
    """Yield facts about the ports and the locked-memory limit, or none if there is no port.

    None of them is an error, since a job on one node needs no port.
    """
    if not (found := ports()):
        return
    yield Fact(_TOPIC, _summary(found))
    if os.environ.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        yield Fact(_TOPIC, "NCCL_IB_DISABLE is set, so the ports are not checked")
        return
    allowed = [port for port in found if _is_allowed(port)]
    active = [port for port in allowed if port.is_active]
    for port in allowed:
        if not port.is_active and (why := _why_it_should_be_active(port)):
            text = f"port {port.device}:{port.number} {why}, so NCCL will not use it; see ibstat"
            yield Fact(_TOPIC, text, "warning")
    # Many Ethernet adapters have an RDMA port that nobody means to use.
    meant = [port for port in found if port.link_layer == "InfiniBand" or _is_named(port)]
    if not active:
        if meant:
            setting = os.environ.get("NCCL_IB_HCA")
            which = f" that NCCL_IB_HCA={setting} allows" if setting else ""
            yield Fact(_TOPIC, f"no InfiniBand port{which} is active; {_SOCKETS}", "warning")
    elif any(os.access(file, os.R_OK | os.W_OK) for file in _DEVICE_FILES.glob("uverbs*")):
        yield _memlock()
    elif set(meant) & set(active):
        text = (
            f"this process can open no {_DEVICE_FILES}/uverbs* device; {_SOCKETS}. In Docker, add "
            "--device /dev/infiniband"
        )
        yield Fact(_TOPIC, text, "warning")


def _summary(found: list[Port]) -> str:
    kinds = Counter((port.gigabits, port.link_layer) for port in found if port.is_active)
    parts = [f"{kinds.total()} of {len(found)} ports active"]
    parts += [f"{count} x {rate:g} Gb/s {layer}" for (rate, layer), count in kinds.items()]
    if others := [f"{port.device}:{port.number}" for port in found if not port.is_active]:
        parts.append(f"not active: {' '.join(others)}")
    return ", ".join(parts)


def _why_it_should_be_active(port: Port) -> str | None:
    """Return what shows that an inactive port is not merely unused, if anything does."""
    folder = _SYSFS / port.device / "ports" / str(port.number)
    if _is_named(port):
        return "is named in NCCL_IB_HCA, but is not active"
    if port.link_layer != "InfiniBand":
        return None
    if _state(folder) in ("INIT", "ARMED"):
        return "has a link, but no subnet manager has activated it"
    received = _read(folder / "counters" / "port_rcv_packets")
    return "has carried traffic, but is now down" if received.isdigit() and int(received) else None


def _hca_setting() -> tuple[bool, bool, list[list[str]]]:
    """Return whether NCCL_IB_HCA excludes, whether it is exact, and each [device, port, ...]."""
    setting = os.environ.get("NCCL_IB_HCA", "")
    rest = setting.removeprefix("^")
    entries = [entry.split(":") for entry in rest.removeprefix("=").split(",") if entry]
    return setting.startswith("^"), rest.startswith("="), entries


def _is_listed(port: Port, is_exact: bool, entries: list[list[str]]) -> bool:
    return any(
        (port.device == name if is_exact else port.device.startswith(name))
        and rest[:1] in ([], [""], [str(port.number)])
        for name, *rest in entries
    )


def _is_allowed(port: Port) -> bool:
    excludes, is_exact, entries = _hca_setting()
    return not entries or _is_listed(port, is_exact, entries) != excludes


def _is_named(port: Port) -> bool:
    """Return whether NCCL_IB_HCA asks for this very port, and not just for a prefix like mlx5."""
    excludes, _, entries = _hca_setting()
    # A device's name alone asks for whichever of its ports is active, which is usually the first.
    entries = [entry if len(entry) > 1 else [*entry, "1"] for entry in entries]
    return not excludes and _is_listed(port, True, entries)


def _memlock() -> Fact:
    topic, (limit, hard_limit) = "locked memory", resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit < 0 or _may_exceed_memlock():
        return Fact(topic, "unlimited")
    size = gibibytes(limit) if limit >= 1 << 20 else f"{limit >> 10} KiB"
    if limit >= _LOW_MEMLOCK_BYTES:
        return Fact(topic, f"{size} per process")
    remedy = (
        "run ulimit -l unlimited before the job"
        if hard_limit < 0
        else "ask for an unlimited memlock limit; in Docker, add --ulimit memlock=-1"
    )
    text = (
        f"a process may lock only {size} of memory, so between nodes NCCL is likely to fail in "
        f"ibv_reg_mr or ibv_create_cq; {remedy}"
    )
    return Fact(topic, text, "warning")


def _may_exceed_memlock() -> bool:
    """Return whether this process has CAP_IPC_LOCK, which counts only outside a user namespace."""
    found = re.search(r"^CapEff:\s*([0-9a-f]+)", _read(_PROCESS / "status"), re.MULTILINE)
    has_all_users = _read(_PROCESS / "uid_map").split() in ([], ["0", "0", "4294967295"])
    return bool(found and int(found[1], 16) & _CAP_IPC_LOCK) and has_all_users


def _state(folder: Path) -> str:
    """Return the name in a port's state, which sysfs gives as "4: ACTIVE"."""
    return _read(folder / "state").rpartition(" ")[2]


def _read(file: Path) -> str:
    """Return a file's text, or "". Reading the rate of a port that is down can fail."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
