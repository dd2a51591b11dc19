"""Check a Hydra config whose script is not available, by doing what a typical script would."""

from __future__ import annotations

import os
import re

from zdoctor.frontends.hydra.compose import Composer
from zdoctor.frontends.hydra.interpolate import UnresolvedNode, resolved
from zdoctor.frontends.hydra.stub import HydraStub
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, Instance, Member
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Map, Node, Seq, UnknownNode, rebuilt, text_of


def run_config(path: str, program: Program, hydra: HydraStub) -> None:
    """Compose the config, instantiate each trainer in it, and call `fit` on Lightning's."""
    workspace, folder = program.workspace, os.path.dirname(os.path.abspath(path))
    # A file whose defaults name groups by absolute path is inside a group's folder, one level
    # below the root.
    is_nested = re.search(r"^\s*- (\w+ )?/\w", workspace.files.display_text(path), re.MULTILINE)
    root = os.path.dirname(folder) if is_nested else folder
    config = Composer(root, workspace, is_complete=False).compose(
        os.path.relpath(path, root), [], Location(path)
    )
    # The rest of the config or the command line may supply the values that this file leaves unset.
    config = rebuilt(
        resolved(config),
        lambda n: UnknownNode(n.at, n.needs) if isinstance(n, UnresolvedNode) else n,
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

    # Assume that the missing script sets a seed, as most do.
    program.record("seed", "seed", None, by_rank=False)
    call = Arguments(trainer.at, [part("model", "module")])
    call.keywords.slots["datamodule"] = Entry(None, part("data", "datamodule"))
    program.interpreter.call(Member(trainer, "fit", trainer.at), call)
