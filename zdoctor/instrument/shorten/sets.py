"""Gives a set of strings another order in each process, as Python's random hash seed does.

Forked ranks share one hash seed, which would hide a vocabulary that is numbered from a set.
"""

from __future__ import annotations

import ast
import os
from typing import Any

from zdoctor.instrument.job import context
from zdoctor.instrument.shorten.sites import location_of
from zdoctor.model.events import Observed
from zdoctor.model.syntax import last_name

_SORTS = ("sorted", "sort")
_salts: list[bytes] = []
_seen: set[str] = set()


def start() -> None:
    """Call this as a process starts, since a later change of the variable has no effect on it."""
    is_random = os.environ.get("PYTHONHASHSEED", "random") == "random"
    _salts[:] = [os.urandom(8)] * is_random


def ordered(site: str, value: Any) -> Any:
    if not (_salts and type(value) is set and len(value) > 1):
        return value
    if not all(type(each) is str for each in value):
        return value
    if site not in _seen:
        _seen.add(site)
        context.emit(Observed("set-order", {}, (location_of(site),)))
    return sorted(value, key=lambda each: hash((_salts[0], each)))


def sorted_at_once(tree: ast.AST) -> set[ast.AST]:
    """Return the expressions whose order cannot matter, because their first use is to sort them.

    That is `list(x)` in `sorted(list(x))`, and in `y = list(x)` if `y.sort()` is `y`'s next use.
    """
    nodes = [*ast.walk(tree)]
    found: set[ast.AST] = {
        call.args[0] if call.args else getattr(call.func, "value", call.func)
        for call in nodes
        if isinstance(call, ast.Call) and last_name(call.func) in _SORTS
    }
    names = {last_name(each) for each in found} - {""}
    reads = [n for n in nodes if last_name(n) in names and isinstance(n, ast.Name | ast.Attribute)]
    reads = sorted((n for n in reads if isinstance(n.ctx, ast.Load)), key=_start)
    for node in nodes:
        if isinstance(node, ast.Assign) and (name := last_name(node.targets[0])) in names:
            end = node.end_lineno or 0, node.end_col_offset or 0
            if next((n for n in reads if last_name(n) == name and _start(n) >= end), None) in found:
                found.add(node.value)
    return found


def _start(node: ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset
