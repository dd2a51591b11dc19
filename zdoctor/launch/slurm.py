"""Read the nodes, the tasks and the GPUs of an allocation from SLURM's variables."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping

_MAX_HOSTS = 100_000
_GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_GPU_REQUESTS = ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_VISIBLE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def hosts(nodes: str) -> list[str]:
    """Expand a node list: `gpu[07-08]-ib,big3` is `gpu07-ib`, `gpu08-ib` and `big3`."""
    found: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = (_numbers(part) if index % 2 else [part] for index, part in enumerate(parts))
        found += map("".join, itertools.islice(itertools.product(*choices), _MAX_HOSTS))
    return found


def _numbers(ranges: str) -> list[str]:
    spans = (each.split("-") for each in ranges.split(","))
    return [
        str(number).zfill(len(span[0]))
        for span in spans
        for number in range(int(span[0]), int(span[-1]) + 1)[:_MAX_HOSTS]
    ]


def step_tasks(environment: Mapping[str, str]) -> int:
    # SLURM_PROCID and SLURM_NTASKS will not do: a batch script has them too, though it is a single
    # process.
    return int(environment.get("SLURM_STEP_NUM_TASKS", 1))


def tasks_by_node(environment: Mapping[str, str]) -> list[int]:
    """Return the number of the step's tasks on each node, which SLURM writes as `8(x2),4`."""
    listed = re.findall(
        r"(\d+)(?:\(x(\d{1,5})\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")
    )
    if listed:
        return [int(count) for count, times in listed for _ in range(int(times or 1))]
    nodes = max(int(environment.get("SLURM_STEP_NUM_NODES", 1)), 1)
    share, rest = divmod(step_tasks(environment), nodes)
    return [share + (node < rest) for node in range(nodes)]


def tasks_here(environment: Mapping[str, str]) -> int:
    return tasks_by_node(environment)[int(environment.get("SLURM_NODEID", 0))]


def tasks_by_host(environment: Mapping[str, str]) -> dict[str, int]:
    """Return the step's nodes by name, each with its number of tasks. Empty if not known."""
    names, counts = hosts(environment.get("SLURM_STEP_NODELIST", "")), tasks_by_node(environment)
    return dict(zip(names, counts, strict=True)) if len(names) == len(counts) else {}


def allocated_gpus(environment: Mapping[str, str]) -> int:
    """Return the least number of GPUs that this process must see on its node."""
    listed = (len(environment[name].split(",")) for name in _GPU_LISTS if environment.get(name))
    stated = environment.get("SLURM_GPUS_ON_NODE", "")
    count = int(stated) if stated.isdecimal() else next(listed, 0)
    if not count:
        return int(any(re.search(r"[1-9]\d*$", environment.get(e, "")) for e in _GPU_REQUESTS))
    # A task may be bound to some of them.
    visible = (len(environment[e].split(",")) for e in _VISIBLE_LISTS if environment.get(e))
    return min([count, *visible])
