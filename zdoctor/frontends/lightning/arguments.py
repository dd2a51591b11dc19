"""Validates the arguments of a Trainer and its DeepSpeedStrategy against their signatures."""

from __future__ import annotations

from zdoctor.facts import facts, removals
from zdoctor.frontends import signatures
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.setup import Setup

# Set on a Trainer that was built from a config without its script, which may use a subclass.
ASSUMED_CLASS = "<assumed class>"


def check_arguments(trainer: Instance, setup: Setup, workspace: Workspace) -> None:
    """Add the unknown and removed keyword arguments of `trainer` to `setup`."""
    known, given = facts("lightning"), trainer.arguments.keywords
    removed, is_certain = removals.LIGHTNING_TRAINER, ASSUMED_CLASS not in trainer.slots
    signatures.check(
        given, "Trainer", "lightning", known["trainer"], removed, setup, workspace, is_certain
    )
    if is_a(strategy := trainer.node("strategy"), "DeepSpeedStrategy"):
        given, valid = strategy.arguments.keywords, known["deepspeed_strategy"]
        signatures.check(given, "DeepSpeedStrategy", "lightning", valid, {}, setup, workspace)
