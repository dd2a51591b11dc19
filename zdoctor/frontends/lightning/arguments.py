"""Holds the arguments of a Trainer and its DeepSpeedStrategy against their real signatures."""

from __future__ import annotations

from collections.abc import Iterable

from zdoctor.facts import facts, removals
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.releases import is_dumped
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import RemovedKey, Setup, StrayKey
from zdoctor.syntax.python.objects import Instance
from zdoctor.syntax.tree import may_be_unset

# Set on a Trainer that we made from a config alone: the real script may use a subclass.
ASSUMED_CLASS = "<assumed class>"


def check_arguments(trainer: Instance, setup: Setup, workspace: Workspace) -> None:
    release = setup.releases["lightning"] = workspace.release("lightning", trainer.at)

    def check(instance: Instance, name: str, valid: Iterable[str]) -> None:
        is_certain = is_dumped("lightning", release) and ASSUMED_CLASS not in instance.slots
        valid = tuple(valid)
        for key, entry in instance.arguments.keywords.entries():
            if key in valid or may_be_unset(entry):
                continue
            if instance is trainer and (removal := removals.LIGHTNING_TRAINER.get(str(key))):
                setup.removed_keys.append(RemovedKey(str(key), entry.at, "lightning", *removal))
            else:
                stray = StrayKey(str(key), entry.at, "", name, "doubtful", valid)
                setup.stray_keys.append(stray._replace(fate="refused") if is_certain else stray)

    check(trainer, "Trainer", facts("lightning")["trainer"])
    if is_a(strategy := trainer.node("strategy"), "DeepSpeedStrategy"):
        check(strategy, "DeepSpeedStrategy", facts("lightning")["deepspeed_strategy"])
