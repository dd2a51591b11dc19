"""What each process of a probe has, and which ranks it runs."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from zdoctor import environment
from zdoctor.environment.devices import FoundGpu
from zdoctor.launch import slurm
from zdoctor.launch.events import Event
from zdoctor.launch.placement import Placement
from zdoctor.model.errors import UsageError
from zdoctor.model.values import Known, known_or
from zdoctor.probes.plan import Settings
from zdoctor.probes.translation import Translation


class Member(NamedTuple):
    """One process that the user or a launcher started."""

    host: str
    local_rank: int = 0
    logs: str = ""
    gpus: tuple[FoundGpu, ...] = ()
    why_no_gpu: str = ""
    # How many GPUs it must see, and what says so.
    expected_gpus: tuple[int, str] = (0, "")
    versions: Mapping[str, str] = {}
    facts: tuple[Event, ...] = ()
    # Why it cannot take part, such as a file that its node does not have.
    error: str = ""
    # False if it has connected, but not finished looking at its node.
    is_complete: bool = False

    @staticmethod
    def from_json(data: Event) -> Member:
        member = Member(**{key: data[key] for key in Member._fields if key in data})
        count, reason = member.expected_gpus
        gpus = tuple(FoundGpu(*each) for each in member.gpus)
        return member._replace(gpus=gpus, expected_gpus=(count, reason))

    def inspected(self, gpu_count: int | None, folder: Path, timeout_s: float) -> Member:
        """Return the member with the versions and the facts of `zdoctor env`."""
        found = environment.inspect(folder, gpu_count, max(timeout_s, 0))
        drivers = [fact.text.partition(",")[0] for fact in found.facts if fact.topic == "driver"]
        versions = {**found.versions, "zdoctor": import_module("zdoctor").__version__}
        versions.update({"driver": drivers[0]} if drivers else {})
        return self._replace(
            versions=versions, facts=tuple(map(asdict, found.facts)), is_complete=True
        )


class Rank(NamedTuple):
    """Where one rank runs."""

    process: int
    host: str
    # Its GPU's index among those that its process sees, and the ranks that number them alike.
    local_rank: int
    local_size: int
    gpu: FoundGpu | None = None


def expected_gpus(settings: Settings) -> tuple[int, str]:
    """Return how many GPUs this process must see, if the user has not chosen the devices."""
    if count := slurm.allocated_gpus(os.environ):
        return count, f"SLURM has allocated {count if count > 1 else 'a GPU'}"
    if isinstance(settings, Translation):
        setup = settings.setup
        allocation = setup.launcher and setup.launcher.allocation
        asked = allocation.gpus_per_node if allocation else None
        accelerator = setup.arguments.text("accelerator")
        if isinstance(accelerator, Known) and accelerator.value in ("gpu", "cuda"):
            return 1, f"the setup asks for GPUs at {accelerator.at or setup.at}"
        if allocation and asked and known_or(asked, 0):
            return 1, f"the setup asks for GPUs at {getattr(asked, 'at', None) or allocation.at}"
    return 0, ""


def assign_ranks(
    members: Mapping[int, Member], placement: Placement, on_gpus: bool, asked: int | None
) -> list[Rank]:
    """Give every GPU a rank, or start the number of ranks that was `asked` for.

    A process that is not among the `members` keeps the ranks that it would have had.
    """
    size = placement.world_size
    limit = 1 if placement.is_one_per_gpu or not on_gpus else None
    by_host = defaultdict[str, dict[int, Member]](dict)
    for number, member in sorted(members.items(), key=lambda each: each[1].local_rank):
        by_host[member.host][number] = member
    if asked is not None and (not on_gpus or asked % size == 0 or limit):
        if asked % size or (placement.is_one_per_gpu and asked != size):
            raise UsageError(
                f"--{'gpus' if on_gpus else 'cpu'} is {asked}, but {placement.launcher} started "
                f"{size} processes; start one for each device, or leave the flag out."
            )
        limit = asked // size
    own: dict[int, list[Rank]] = {}
    for host, there in by_host.items():
        own |= _on_gpus(host, there, limit) if on_gpus else _on_cpus(host, there, limit or 1)
    if on_gpus and limit and asked and sum(map(len, own.values())) < limit * len(members):
        # The nodes differ, as with 8 and 4 GPUs and --gpus 12.
        uneven = assign_ranks(members, placement, on_gpus, None)
        if len(uneven) == asked:
            return uneven
    absent = [Rank(0, "", 0, 1)] * max(len(own.get(0, ())), 1)
    hosts = _hosts_by_process(members, size) if len(members) < size else {}
    return [
        rank._replace(process=number, host=rank.host or hosts.get(number, ""))
        for number in range(size)
        for rank in own.get(number, absent)
    ]


def _on_cpus(host: str, members: dict[int, Member], each: int) -> dict[int, list[Rank]]:
    return {
        number: [Rank(number, host, place * each + i, len(members) * each) for i in range(each)]
        for place, number in enumerate(members)
    }


def _on_gpus(host: str, members: dict[int, Member], limit: int | None) -> dict[int, list[Rank]]:
    """Give each GPU to one of the processes that see it, whether or not they are bound to some."""
    indices: dict[int, list[int]] = {number: [] for number in members}
    known = {n: [gpu.uuid or i for i, gpu in enumerate(m.gpus)] for n, m in members.items()}
    for key in dict.fromkeys(key for keys in known.values() for key in keys):
        number = min((n for n in members if key in known[n]), key=lambda n: len(indices[n]))
        if limit is None or len(indices[number]) < limit:
            indices[number].append(known[number].index(key))
    alike = Counter[tuple[str | int, ...]]()
    for number in members:
        alike[tuple(known[number])] += len(indices[number])
    return {
        n: [Rank(n, host, i, max(alike[tuple(known[n])], i + 1), m.gpus[i]) for i in indices[n]]
        for n, m in members.items()
    }


def _hosts_by_process(members: Mapping[int, Member], size: int) -> dict[int, str]:
    """Return the hosts of the processes, as far as SLURM's list agrees with those that arrived."""
    counts = slurm.tasks_by_host(os.environ)
    if not counts or (size % len(counts) and sum(counts.values()) != size):
        return {}
    if sum(counts.values()) != size:
        # srun has started a launcher on each node.
        counts = dict.fromkeys(counts, size // len(counts))
    listed = [host for host, count in counts.items() for _ in range(count)]
    cyclic = [h for turn in range(max(counts.values())) for h, n in counts.items() if turn < n]
    for order in (listed, cyclic):
        if all(order[n] in (m.host, m.host.partition(".")[0]) for n, m in members.items()):
            return dict(enumerate(order))
    return {}
