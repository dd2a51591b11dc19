"""Read `#SBATCH` lines and `srun` flags, and derive the variables that SLURM sets from them."""

from __future__ import annotations

import re
from typing import Literal

from zdoctor.frontends import read
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.model.launch import Allocation
from zdoctor.model.values import ABSENT, Absent, Known, Location, Unknown, Value
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, UnknownNode, text_of

_NODES_NEEDED = Unknown("the number of nodes in the SLURM allocation: add an #SBATCH --nodes line")
_SHORT = {"N": "nodes", "n": "ntasks", "J": "job-name", "G": "gpus"}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "ntask-per-node": "ntasks-per-node"}
_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "gres")
_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "tasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "gpus_per_node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}


class Directives:
    """The `#SBATCH` lines of one script."""

    def __init__(self, text: str, path: str, nodes: int | None) -> None:
        """`nodes` acts as `sbatch --nodes`, which takes precedence over the script's own line."""
        self.at: Location | None = None
        self._options = Map(None)
        self._dead_lines: list[tuple[Location, Literal["late", "variable"]]] = []
        self._is_disguised = bool(
            re.search(r"(unset|export) .*\bSLURM_(NTASKS\w*|JOB_NAME)(=|\s|$)", text)
        )
        has_commands = False
        for number, line in enumerate(text.split("\n"), 1):
            at = Location(path, number)
            if not line.startswith("#SBATCH"):
                has_commands |= bool(line.strip()) and not line.lstrip().startswith("#")
                continue
            self.at = self.at or at
            texts = line[7:].partition("#")[0].replace("=", " ", 1).split()
            options = _options([_word(text.strip("\"'"), at) for text in texts])
            if has_commands:
                self._dead_lines.append((at, "late"))
                continue
            if "$" in line.partition(" #")[0] and options.slots.keys() & _COUNTS:
                self._dead_lines.append((at, "variable"))
            self._options.slots.update(options.slots)
        if nodes and self.at:
            given = self._options.slots.get("nodes")
            nodes_at = given.at if given else self.at
            self._options.slots["nodes"] = Entry(nodes_at, Scalar(str(nodes), nodes_at))

    def presets(self) -> dict[str, tuple[str, Location]]:
        """Return the `SLURM_*` variables whose values the directives determine."""
        allocation = self.allocation(None, [])
        return {
            name: (str(value.value), value.at or allocation.at)
            for field, names in _VARIABLES.items()
            for name in names
            if allocation and isinstance(value := getattr(allocation, field), Known) and value.at
        }

    def allocation(self, srun: Node | None, flags: list[Node]) -> Allocation | None:
        """Return the allocation with srun's `flags` applied, or None if SLURM is not used."""
        srun_options = _options(flags)
        if (at := self.at or (srun.at if srun else None)) is None:
            return None
        options = read.overlay(self._options, srun_options)
        if unseen := CommandLine.split(flags).unseen:
            options.slots.update(dict.fromkeys(_COUNTS[:3], Entry(unseen.at, unseen)))
        if "ntasks" in srun_options.slots and "ntasks-per-node" not in srun_options.slots:
            options.slots.pop("ntasks-per-node", None)
        nodes, tasks, per_node, total, gpus, per_task, gres = (
            read.value(options.get(name), _count) for name in _COUNTS
        )
        if isinstance(nodes, Absent):
            # Without --nodes, SLURM allocates as many nodes as the tasks or GPUs need, or the
            # number is on sbatch's own command line.
            is_one = self.at and isinstance(tasks, Absent) and isinstance(total, Absent)
            nodes = Known(1) if is_one else _NODES_NEEDED
        if "gres" in options.slots and "gpu" not in (text_of(options.node("gres")) or "gpu"):
            gres = ABSENT
        tasks_per_node = per_node if not isinstance(per_node, Absent) else _ratio(tasks, nodes)
        candidates = (gpus, gres, _ratio(total, nodes), _product(per_task, tasks_per_node))
        return Allocation(
            at,
            nodes,
            tasks,
            per_node,
            next((each for each in candidates if not isinstance(each, Absent)), ABSENT),
            read.value(options.get("job-name"), str),
            srun.at if srun else None,
            self._is_disguised,
            tuple(self._dead_lines),
        )


def _word(text: str, at: Location) -> Node:
    return UnknownNode(at) if "$" in text or "{" in text else Scalar(text, at)


def _options(words: list[Node]) -> Map:
    options = Map(None)
    for flag in CommandLine.split(words).flags:
        name, value = flag.name.lstrip("-"), flag.value
        if not flag.name.startswith("--"):
            name, value = (
                _SHORT.get(name[0], name),
                Scalar(name[1:], flag.at) if name[1:] else value,
            )
        if value:
            options.slots[_ALIASES.get(name, name)] = Entry(flag.at, value)
    return options


def _count(raw: object) -> int | None:
    """Return the count in a value such as "4", "a100:4" or "gpu:a100:4"."""
    found = re.fullmatch(r"(?:[\w.-]+:){0,2}([1-9]\d{0,6})", str(raw))
    return int(found[1]) if found else None


def _ratio(whole: Value[int], parts: Value[int]) -> Value[int]:
    if isinstance(whole, Known) and isinstance(parts, Known) and whole.value % parts.value == 0:
        return Known(whole.value // parts.value, whole.at)
    return ABSENT


def _product(one: Value[int], other: Value[int]) -> Value[int]:
    if isinstance(one, Known) and isinstance(other, Known):
        return Known(one.value * other.value, one.at)
    return ABSENT
