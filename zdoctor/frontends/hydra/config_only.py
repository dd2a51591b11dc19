"""A Hydra config without its script: builds what it names, as the usual script would."""

from __future__ import annotations

import os
import re

from zdoctor.frontends.hydra.compose import Composer
from zdoctor.frontends.hydra.interpolate import Dangling, resolved
from zdoctor.frontends.hydra.stub import HydraStub
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, Instance, Member
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Map, Node, Seq, UnknownNode, rebuilt, text_of


def run_config(path: str, program: Program, hydra: HydraStub) -> None:
    workspace, folder = program.workspace, os.path.dirname(os.path.abspath(path))
    # A file that names groups from the root, or sets the root's keys, lies in a group's folder.
    is_nested = re.search(r"^\s*- (\w+ )?/\w", workspace.files.loose_text(path), re.MULTILINE)
    root = os.path.dirname(folder) if is_nested else folder
    config = Composer(root, workspace, is_whole=False).compose(
        os.path.relpath(path, root), [], Location(path)
    )
    # What a fragment lacks, the rest of the config or the command line may give.
    config = rebuilt(
        resolved(config), lambda n: UnknownNode(n.at, n.needs) if isinstance(n, Dangling) else n
    )
    if not isinstance(config, Map):
        return
    sections = [config, *(entry.node for _, entry in config.entries())]
    for section in sections:
        target = text_of(section.node("_target_")) or "" if isinstance(section, Map) else ""
        if not target.endswith(("Trainer", "TrainingArguments")):
            continue
        extra = Arguments(section.at)
        if isinstance(callbacks := config.slots.get("callbacks"), Entry) and section is not config:
            built = hydra.instantiate(callbacks.node)
            items = (
                [e.node for _, e in built.entries()] if isinstance(built, Map | Seq) else [built]
            )
            extra.keywords.slots["callbacks"] = Entry(
                callbacks.at,
                Seq(callbacks.at, [n for n in items if isinstance(n, Instance | UnknownNode)]),
            )
        trainer = hydra.instantiate(section, extra if "lightning" in target else None)
        if is_a(trainer, "Trainer"):
            _fit(trainer, config if section is not config else Map(None), program, hydra)


def _fit(trainer: Node, config: Map, program: Program, hydra: HydraStub) -> None:
    def part(*names: str) -> Node:
        found = next(filter(None, map(config.node, names)), None)
        if isinstance(found, Map) and "_target_" in found.slots:
            return hydra.instantiate(found)
        return UnknownNode(trainer.at, f"the {names[0]}: pass the script that uses this config too")

    # The script that we have not seen usually seeds.
    program.record("seed", "seed", None, by_rank=False)
    call = Arguments(trainer.at, [part("model", "module")])
    call.keywords.slots["datamodule"] = Entry(None, part("data", "datamodule"))
    program.interpreter.call(Member(trainer, "fit", trainer.at), call)
