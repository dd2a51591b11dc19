"""Recognize the classes of Transformers, TRL and Sentence Transformers."""

from __future__ import annotations

import re

from zdoctor.interpreter.python.objects import Class, External, Instance
from zdoctor.parsers.tree import Node

_ARGUMENTS = re.compile(
    r"(transformers|sentence_transformers)\..*TrainingArguments$"
    r"|trl\..*(SFT|PO|KTO|RLOO|Reward|GKD|PRM|BCO|NashMD|GOLD|MiniLLM|Distillation|v2)Config$"
)


def _externals(node: Node | None) -> list[str]:
    cls = node.cls if isinstance(node, Instance) else node
    lineage = cls.mro if isinstance(cls, Class) else [cls]
    return [base.name for base in lineage if isinstance(base, External)]


def is_arguments_class(node: Node | None) -> bool:
    """Return whether the node is a training arguments class, or an instance of one."""
    return arguments_class(node) is not None


def is_arguments_name(dotted: str) -> bool:
    return bool(_ARGUMENTS.match(dotted))


def arguments_class(node: Node | None) -> str | None:
    """Return the dotted name of the training arguments class that the node is or derives from."""
    return next(filter(is_arguments_name, _externals(node)), None)


def default_arguments_class(trainer: str) -> str | None:
    """Return the class of the arguments that a trainer creates if it is given none."""
    if trainer.startswith("transformers."):
        return "transformers.TrainingArguments"
    return trainer.removesuffix("Trainer") + "Config" if trainer.startswith("trl.") else None


def is_trainer(node: Node | None) -> bool:
    packages = ("transformers.", "trl.", "sentence_transformers.")
    return any(name.startswith(packages) and name.endswith("Trainer") for name in _externals(node))
