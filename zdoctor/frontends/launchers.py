"""The Python scripts that a shell script starts, each with its flags and environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from zdoctor.frontends import read
from zdoctor.frontends.program import Launch
from zdoctor.frontends.workspace import GPUS_NEEDED, Workspace
from zdoctor.model.values import Known, Value
from zdoctor.syntax.files import find
from zdoctor.syntax.python.command_line import CommandLine
from zdoctor.syntax.shell import parse_shell
from zdoctor.syntax.tree import Entry, Node, text_of

_LAUNCHER = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|srun|mpirun|uv")


def find_launches(path: str, workspace: Workspace) -> Iterator[tuple[str, Launch]]:
    script = parse_shell(workspace.files.loose_text(path), path)
    written = frozenset(map(os.path.basename, script.writes))
    for command in script.commands:
        texts = [text_of(word) for word in command.words]
        if texts[:1] == ["echo"]:
            continue
        launched = False
        for index, text in enumerate(texts):
            if launched and text:
                is_module = texts[index - 1] == "-m" and not text.startswith("torch.")
                name = text.replace(".", os.sep) + ".py" if is_module else text
                if name.endswith(".py") and (target := find(name, path, command.working_dir)):
                    size = _world_size(command.words[:index])
                    words = command.words[index + 1 :]
                    folder = command.working_dir
                    yield target, Launch(words, command.environment, size, folder, written)
                    break
            # An unknown first word, such as $PYTHON, may well be a launcher.
            launched |= bool(_LAUNCHER.fullmatch(os.path.basename(text))) if text else index == 0


def _world_size(words: list[Node]) -> Value[int]:
    line = CommandLine.split(words)
    flags = {
        flag.name.lstrip("-").replace("-", "_"): Entry(flag.at, flag.value)
        for flag in line.flags
        if flag.value
    }
    if "include" in flags and (hosts := text_of(flags["include"].node)):
        slots = [host.partition(":")[2] for host in hosts.split("@")]
        total = sum(len(listed.split(",")) for listed in slots)
        return Known(total, flags["include"].at) if all(slots) else GPUS_NEEDED
    per_node = read.value(flags.get("nproc_per_node") or flags.get("num_gpus"), read.integer)
    stated = flags.get("nnodes") or flags.get("num_nodes")
    nodes = read.value(stated, read.integer) if stated else Known(1)
    if line.unseen or (not stated and flags.keys() & {"hostfile", "H"}):
        return GPUS_NEEDED
    if isinstance(per_node, Known) and isinstance(nodes, Known) and per_node.value > 0:
        return Known(per_node.value * nodes.value, per_node.at) if nodes.value > 0 else GPUS_NEEDED
    return GPUS_NEEDED
