"""Read `#SBATCH` lines and `srun` flags, and derive the variables that SLURM sets from them."""

from __future__ import annotations

import re
from typing import Literal

from zdoctor.frontends import read
from zdoctor.interpreter.python.command_line import CommandLine
from zdoctor.interpreter.shell import pasted
from zdoctor.interpreter.shell.state import Submission
from zdoctor.interpreter.shell.text import HOLE
from zdoctor.model.launch import Allocation, StrayCharacter
from zdoctor.model.values import ABSENT, Absent, Known, Location, Unknown, Value, first_set
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, UnknownNode, text_of

_NODES_NEEDED = Unknown("the number of nodes in the SLURM allocation: add an #SBATCH --nodes line")
_SHORT = {"N": "nodes", "n": "ntasks", "J": "job-name", "G": "gpus"}
_SHORT |= {"C": "constraint", "c": "cpus-per-task"}
_ALIASES = {"tasks-per-node": "ntasks-per-node", "ntask-per-node": "ntasks-per-node"}
_COUNTS = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "gres")
# These decide which GPUs a task sees, in place of --gpus-per-task.
_BINDINGS = {"gpu-bind", "tres-bind", "gres-flags"}
_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "tasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "tasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "gpus_per_node": ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
}


class Directives:
    """The `#SBATCH` lines of one script, with the flags of the `sbatch` that submits it."""

    def __init__(self, submission: Submission, nodes: int | None) -> None:
        """`nodes` acts as `sbatch --nodes`, which takes precedence over the script's own line."""
        self.at = next((at for _, at, _ in submission.directives), submission.at)
        self.stray_characters: list[StrayCharacter] = []
        self._options = Map(None)
        self._dead_lines: list[tuple[Location, Literal["late", "variable"]]] = []
        for line, at, is_late in submission.directives:
            if is_late:
                self._dead_lines.append((at, "late"))
                continue
            line = line.partition("#")[0]
            texts = re.findall(r"[^ \t]+", line.replace("=", " ", 1))
            if stray := next(filter(None, map(pasted.in_flag, texts)), None):
                self.stray_characters.append(StrayCharacter(stray, at, True))
                texts = [*map(pasted.retyped_flag, line.split())]
            options = _options([_word(text.strip("\"'"), at) for text in texts])
            if "$" in line and options.slots.keys() & _COUNTS:
                self._dead_lines.append((at, "variable"))
            self._options.slots.update(options.slots)
        self._options = _with_flags(self._options, [*submission.flags])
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

    def allocation(
        self, srun: Node | None, flags: list[Node], is_disguised: bool = False
    ) -> Allocation | None:
        """Return the allocation with srun's `flags` applied, or None if SLURM is not used."""
        if (at := self.at or (srun.at if srun else None)) is None:
            return None
        options, given = _with_flags(self._options, flags), _options(flags).slots
        if "ntasks" in given and "ntasks-per-node" not in given:
            options.slots.pop("ntasks-per-node", None)
        nodes, tasks, per_node, total, gpus, per_task = (
            read.value(options.get(name), _count) for name in _COUNTS[:-1]
        )
        gres = read.value(options.get("gres"), _gpus_in_gres)
        if isinstance(nodes, Absent):
            # Without --nodes, SLURM allocates as many nodes as the tasks or GPUs need, or the
            # number is on sbatch's own command line.
            is_one = self.at and isinstance(tasks, Absent) and isinstance(total, Absent)
            nodes = Known(1) if is_one else _NODES_NEEDED
        if "gres" in options.slots and "gpu" not in (text_of(options.node("gres")) or "gpu"):
            gres = ABSENT
        tasks_per_node = per_node if not isinstance(per_node, Absent) else _ratio(tasks, nodes)
        job_nodes = read.value(self._options.get("nodes"), _count) if self.at else nodes
        candidates = (gpus, gres, _ratio(total, nodes), _product(per_task, tasks_per_node))
        gpus = next((each for each in candidates if not isinstance(each, Absent)), ABSENT)
        return Allocation(
            at,
            nodes,
            tasks,
            per_node,
            gpus,
            read.value(options.get("job-name"), str),
            srun.at if srun else None,
            is_disguised,
            tuple(self._dead_lines),
            job_nodes,
            ABSENT if options.slots.keys() & _BINDINGS else per_task,
            first_set(_gpu_type(options), _gpu_type(self._options)),
            read.value(options.get("constraint"), str),
            _memory_per_node(self._options, tasks_per_node, gpus),
        )


def _word(text: str, at: Location) -> Node:
    return UnknownNode(at) if "$" in text or "{" in text or HOLE.search(text) else Scalar(text, at)


def _with_flags(options: Map, flags: list[Node]) -> Map:
    """Apply the flags of sbatch or srun. An unknown word among them may set any count."""
    result = read.overlay(options, _options(flags))
    if unseen := CommandLine.split(flags).unseen:
        result.slots.update(dict.fromkeys(_COUNTS[:3], Entry(unseen.at, unseen)))
    return result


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


def _gpus_in_gres(raw: object) -> int | None:
    """Return the GPUs in a list such as "gpu:a100:4,lscratch:100". A count defaults to 1."""
    items = [item.removeprefix("gres/").replace("=", ":") for item in str(raw).split(",")]
    counts = [
        _count(item if re.search(r":\d+$", item) else f"{item}:1")
        for item in items
        if item.partition(":")[0] == "gpu"
    ]
    return None if None in counts or not counts else sum(filter(None, counts))


def _gpu_type(options: Map) -> Value[str]:
    """Return the "a100" of "--gres=gpu:a100:4" or of "--gpus-per-node=a100:4"."""
    for name in _COUNTS[3:]:
        pattern = r"\bgpu:(\d*[a-z][\w.-]*|\d+(?=[:=]))" if name == "gres" else r"^([\w.-]+):\d"
        if found := re.search(pattern, text_of(options.node(name)) or "", re.IGNORECASE):
            return Known(found[1], options.slots[name].at)
    return ABSENT


def _memory_per_node(options: Map, tasks: Value[int], gpus: Value[int]) -> Value[int]:
    """Return the job's memory on one node. `--mem=0` asks for all of it, and so states none."""
    whole, per_gpu, per_cpu = (
        read.value(options.get(f"mem{unit}"), _bytes) for unit in ("", "-per-gpu", "-per-cpu")
    )
    cpus = (
        _product(read.value(options.get(f"cpus-per-{unit}"), _count), count)
        for unit, count in (
            ("task", Known(1) if isinstance(tasks, Absent) else tasks),
            ("gpu", gpus),
        )
    )
    return first_set(whole, _product(per_gpu, gpus), _product(per_cpu, first_set(*cpus)))


def _bytes(raw: object) -> int | None:
    """Return a size such as "200G". Without a unit, it is in MiB."""
    found = re.fullmatch(r"([1-9]\d{0,11})(?:([KMGT])I?B?)?", str(raw).upper())
    return int(found[1]) << 10 * " KMGT".index(found[2] or "M") if found else None


def _ratio(whole: Value[int], parts: Value[int]) -> Value[int]:
    if isinstance(whole, Known) and isinstance(parts, Known) and whole.value % parts.value == 0:
        return Known(whole.value // parts.value, whole.at)
    return ABSENT


def _product(one: Value[int], other: Value[int]) -> Value[int]:
    if isinstance(one, Known) and isinstance(other, Known):
        return Known(one.value * other.value, one.at)
    return ABSENT
