"""Recognizes Lightning's classes under any of their import paths."""

from __future__ import annotations

from typing import TypeGuard

from zdoctor.interpreter.python.objects import Instance
from zdoctor.parsers.tree import Node


def lightning_class(node: Node | None) -> str | None:
    """Return the name of the Lightning class that `node` is an instance of, or None.

    An instance of a user-defined subclass counts as one of its Lightning base.
    """
    for dotted in node.externals if isinstance(node, Instance) else ():
        parts = dotted.split(".")
        if parts[0] in ("lightning", "pytorch_lightning", "lightning_fabric"):
            return parts[-1]
    return None


def is_a(node: Node | None, *names: str) -> TypeGuard[Instance]:
    """Return whether `lightning_class(node)` is one of `names`."""
    return lightning_class(node) in names
