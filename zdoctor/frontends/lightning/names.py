"""Recognises Lightning's classes, by whichever of their many import paths they are reached."""

from __future__ import annotations

from typing import TypeGuard

from zdoctor.interpreter.python.objects import Instance
from zdoctor.parsers.tree import Node


def lightning_class(node: Node | None) -> str | None:
    """The Lightning class that a node is an instance of, directly or through local subclasses."""
    for dotted in node.externals if isinstance(node, Instance) else ():
        parts = dotted.split(".")
        if parts[0] in ("lightning", "pytorch_lightning", "lightning_fabric"):
            return parts[-1]
    return None


def is_a(node: Node | None, *names: str) -> TypeGuard[Instance]:
    return lightning_class(node) in names
