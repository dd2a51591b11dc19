"""Determine each launcher's number of nodes, ranks per node and rendezvous address.

There is one function per launcher, which returns the `Launcher` with those fields filled in.
"""

from __future__ import annotations

import re

from zdoctor.frontends import read
from zdoctor.frontends.workspace import GPUS_NEEDED, References, Workspace
from zdoctor.interpreter.shell.text import Word
from zdoctor.model.launch import FROM_BATCH_SHELL, OWN_HOST, PER_NODE, Launcher, count_devices
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Known,
    Location,
    Unknown,
    Value,
    convert,
    or_default,
)
from zdoctor.parsers.tree import Entry, Map, Node, NotAnalyzed, Scalar, Unparsable, text_of

_SLURM_RANK_VARIABLES = ("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID")
_LOCAL_HOSTNAME = re.compile(r"HOSTNAME|SLURMD_NODENAME|(\$\(|`)hostname\b.*")
_COUNTS_GPUS = re.compile(
    r"(\$\(|`)(nvidia-smi [^|]*\| *wc -l *|python[^|]*device_count\(\)\W+)[)`]"
)
_HOST_LINE = re.compile(r"(\S+)\s+slots=(\d{1,6})")


def torchrun(launcher: Launcher, options: Map) -> Launcher:
    per_node = or_default(_count(options.get("nproc_per_node")), 1)
    if text_of(given := options.node("nproc_per_node")) in ("gpu", "auto") or _counts_gpus(given):
        per_node = _visible_gpus(launcher)
    endpoint = options.get("rdzv_endpoint")
    return launcher._replace(
        nodes=or_default(_count(options.get("nnodes")), 1),
        ranks_per_node=per_node,
        node_rank=_node_rank(options.get("node_rank")),
        address=_address(
            endpoint
            if text_of(endpoint and endpoint.node) != "" and endpoint
            else options.get("master_addr")
        ),
        random_port_at=_random_port(options, "master_port", "rdzv_endpoint"),
        needs_agents=True,
    )


def accelerate(launcher: Launcher, options: Map) -> Launcher:
    nodes = or_default(_count(options.get("num_machines")), 1)
    total = _count(options.get("num_processes"))
    per_node: Value[int] = _visible_gpus(launcher) if isinstance(total, Absent) else GPUS_NEEDED
    if isinstance(total, Known) and isinstance(nodes, Known) and total.value >= nodes.value:
        per_node = convert(total, lambda count: count // nodes.value)
    kind = text_of(options.node("distributed_type"))
    if kind == "NO":
        per_node = Known(1, options.slots["distributed_type"].at)
    # DeepSpeed's own multi-node launchers log in to the other nodes.
    is_standard = text_of(options.node("deepspeed_multinode_launcher")) == "standard"
    return launcher._replace(
        nodes=nodes,
        ranks_per_node=per_node,
        node_rank=_node_rank(options.get("machine_rank")),
        address=_address(options.get("main_process_ip")),
        random_port_at=_random_port(options, "main_process_port"),
        needs_agents=kind in ("MULTI_GPU", "FSDP") or (kind == "DEEPSPEED" and is_standard),
    )


def deepspeed(launcher: Launcher, options: Map, references: References) -> Launcher:
    found, slots = _hostfile(options.get("hostfile"), references)
    nodes, per_node = _count(options.get("num_nodes")), _count(options.get("num_gpus"))
    if included := options.get("include"):
        hosts = [host.partition(":")[2] for host in (text_of(included.node) or "").split("@")]
        counts = {len(listed.split(",")) if listed else 0 for listed in hosts}
        nodes = Known(len(hosts), included.at) if text_of(included.node) else GPUS_NEEDED
        per_node = (
            Known(max(counts), included.at) if len(counts) == 1 and all(counts) else GPUS_NEEDED
        )
    elif options.get("exclude"):
        nodes = per_node = GPUS_NEEDED
    elif slots and isinstance(found, Known):
        nodes = Known(len(slots), found.at) if isinstance(nodes, Absent) else nodes
        if isinstance(per_node, Absent):
            per_node = Known(slots[0], found.at) if len(set(slots)) == 1 else GPUS_NEEDED
    elif options.get("hostfile") and isinstance(nodes, Absent):
        nodes = GPUS_NEEDED
    return launcher._replace(
        nodes=or_default(nodes, 1),
        ranks_per_node=_visible_gpus(launcher) if isinstance(per_node, Absent) else per_node,
        hostfile_found=found,
        forwards_variables=_has_environment_file(launcher, references),
        added_flag=None if options.get("no_local_rank") else "--local_rank",
    )


def _has_environment_file(launcher: Launcher, references: References) -> bool:
    """Return whether deepspeed may find a file of variables to forward."""
    # The file that DS_ENV_FILE names may well be on the cluster only.
    is_named = "DS_ENV_FILE" in launcher.environment.values
    default = launcher.at and references.locate(Scalar(".deepspeed_env"), launcher.at.path)
    return is_named or bool(default)


def fabric(launcher: Launcher, options: Map) -> Launcher:
    devices = options.get("devices")
    # A list, such as "0,1", names the devices.
    listed = (text_of(devices.node) or "") if devices else ""
    per_node = or_default(_count(devices), 1)
    if devices and "," in listed:
        per_node = Known(count_devices(listed), devices.at)
    elif listed in ("auto", "-1"):
        per_node = _visible_gpus(launcher)
    return launcher._replace(
        nodes=or_default(_count(options.get("num_nodes")), 1), ranks_per_node=per_node
    )


def completed(launcher: Launcher, workspace: Workspace) -> Launcher:
    """Take from `--nodes` and `--gpus` the counts that the script leaves to run time."""
    nodes, per_node, gpus = launcher.nodes, launcher.ranks_per_node, workspace.gpus
    if isinstance(nodes, Unknown) and workspace.nodes:
        nodes = Known(workspace.nodes)
    is_open = isinstance(per_node, Unknown) and isinstance(_visible_gpus(launcher), Unknown)
    if is_open and gpus and isinstance(nodes, Known) and gpus % nodes.value == 0:
        per_node = Known(gpus // (workspace.nodes or nodes.value))
    return launcher._replace(nodes=nodes, ranks_per_node=per_node)


def plain(launcher: Launcher) -> Launcher:
    """Fill in the topology of a command without a launcher, whose processes srun may start."""
    given = launcher.allocation
    if given is None or given.srun_at is None or not isinstance(given.tasks_per_node, Known):
        return launcher
    return launcher._replace(nodes=given.nodes, ranks_per_node=given.tasks_per_node)


def world_size(launcher: Launcher) -> Value[int]:
    nodes, per_node = launcher.nodes, launcher.ranks_per_node
    if isinstance(nodes, Known) and isinstance(per_node, Known):
        processes = launcher.options["num_processes"]
        total, at = nodes.value * per_node.value, per_node.at or nodes.at or launcher.at
        return Known(
            total, at, per_node.origin, processes.lost if isinstance(processes, Known) else ()
        )
    return GPUS_NEEDED


def _count(entry: Entry | None) -> Value[int]:
    count = read.value(entry, read.integer)
    return ABSENT if isinstance(count, Known) and count.value < 1 else count


def _counts_gpus(word: Node | None) -> bool:
    """Return whether a word is the output of a command that counts the node's GPUs."""
    holes = word.holes if isinstance(word, Word) and word.parts == ["", ""] else []
    return any(_COUNTS_GPUS.fullmatch(hole.source) for hole in holes)


def _visible_gpus(launcher: Launcher) -> Value[int]:
    visible = launcher.environment.text("CUDA_VISIBLE_DEVICES")
    if isinstance(visible, Known) and visible.value:
        return Known(count_devices(visible.value), visible.at)
    if launcher.allocation and isinstance(launcher.allocation.gpus_per_node, Known):
        return launcher.allocation.gpus_per_node
    return GPUS_NEEDED


def _node_rank(entry: Entry | None) -> Value[str]:
    """Read the node rank. A SLURM variable varies by node only if it is expanded under srun."""
    if entry and isinstance(entry.node, Word):
        for hole in entry.node.holes:
            if hole.source in _SLURM_RANK_VARIABLES:
                return Known(
                    PER_NODE if "srun" in hole.under else FROM_BATCH_SHELL, entry.at, hole.at
                )
    return read.value(entry, str)


def _address(entry: Entry | None) -> Value[str]:
    """Read the rendezvous host, without its port."""
    if entry and isinstance(word := entry.node, Word):
        if ":" in word.parts[0]:
            return Known(word.parts[0].partition(":")[0], entry.at, word.at)
        for hole in word.holes[:1]:
            if _LOCAL_HOSTNAME.fullmatch(hole.source) and "srun" in hole.under:
                return Known(OWN_HOST, entry.at, hole.at)
            if _LOCAL_HOSTNAME.fullmatch(hole.source) or "scontrol" in hole.source:
                return Known("<a node of the job>", entry.at, hole.at)
    return convert(read.value(entry, str), lambda address: address.partition(":")[0])


def _random_port(options: Map, *names: str) -> Location | None:
    """Return the location at which each srun task picks its own random port, if any does."""
    words = (word for name in names if isinstance(word := options.node(name), Word))
    holes = (hole for word in words for hole in word.holes if "srun" in hole.under)
    return next((hole.at for hole in holes if re.search(r"RANDOM|\bshuf\b", hole.source)), None)


def _hostfile(entry: Entry | None, references: References) -> tuple[Value[bool], list[int]]:
    """Return whether the hostfile exists, and the number of slots on each of its hosts."""
    if entry is None or not isinstance(entry.node, Scalar) or entry.at is None:
        return read.value(entry, bool), []
    path = references.locate(entry.node, entry.at.path)
    if not isinstance(path, str):
        # An absolute path may exist on the cluster even though it does not exist here.
        is_missing = path is None and not str(entry.node.value).startswith(("/", "~"))
        needs = f"the hostfile {entry.node.value}, which is not on this machine before the job runs"
        return Known(False, entry.at) if is_missing else Unknown(needs), []
    workspace, slots = references.workspace, {}
    try:
        lines = workspace.files.text(path).split("\n")
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith("#"):
                continue
            found = _HOST_LINE.match(line)
            if found is None or found[1] in slots:
                cause = "repeats a host" if found else "is not of the form 'host slots=8'"
                fix = "give each host one line, such as 'node1 slots=8'"
                raise Unparsable(
                    Location(path, number), f"not a valid hostfile: this line {cause}", fix
                )
            slots[found[1]] = int(found[2])
    except Unparsable as error:
        workspace.unparsable(error, "other")
        return Known(True, entry.at), []
    except NotAnalyzed as reason:
        workspace.unchecked[path] = str(reason)
    workspace.kinds[path] = "other"
    return Known(True, entry.at), list(slots.values())
