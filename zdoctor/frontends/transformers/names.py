"""Recognize the classes of Transformers, TRL and Sentence Transformers."""

from __future__ import annotations

import re

from zdoctor.interpreter.python.objects import Class, External, Instance
from zdoctor.parsers.tree import Node

_ARGUMENTS = re.compile(
    r"(transformers|sentence_transformers)\..*TrainingArguments$"
    r"|trl\..*(SFT|[A-Z]+PO|KTO|RLOO|Reward|GKD|PRM|BCO)Config$"
)
_PLAIN = re.compile(r"transformers\.(.*\.)?(Seq2Seq)?TrainingArguments$")


def _externals(node: Node | None) -> list[str]:
    cls = node.cls if isinstance(node, Instance) else node
    lineage = cls.mro if isinstance(cls, Class) else [cls]
    return [base.name for base in lineage if isinstance(base, External)]


def is_arguments_class(node: Node | None) -> bool:
    """Return whether the node is a training arguments class, or an instance of one."""
    return any(map(_ARGUMENTS.match, _externals(node)))


def is_plain(node: Node | None) -> bool:
    """Return whether the node derives from Transformers' own `TrainingArguments`, not TRL's."""
    return any(map(_PLAIN.match, _externals(node)))


def is_trainer(node: Node | None) -> bool:
    packages = ("transformers.", "trl.", "sentence_transformers.")
    return any(name.startswith(packages) and name.endswith("Trainer") for name in _externals(node))
