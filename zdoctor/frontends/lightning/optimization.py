"""Reads the result of `configure_optimizers`, in each of the forms that Lightning accepts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from zdoctor.frontends import optimizers, read
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Known, Value, or_default
from zdoctor.parsers.tree import Entry, Map, Node, Seq, UnknownNode, is_none

T = TypeVar("T")
_Parts = tuple[list[Node], list[Node]]
_SCHEDULER_OPTIONS = ("interval", "frequency")


def read_optimizers(result: Node, setup: Setup) -> None:
    """Fill in the optimizer and scheduler settings from what `configure_optimizers` returned.

    If `result` depends on an unknown condition, a setting is known only where all branches agree.
    """

    def across_branches(reader: Callable[[_Parts, Node], Value[T]]) -> Value[T]:
        def read_branch(node: Node | None) -> Value[T]:
            if node is None or is_none(node):
                return ABSENT
            parts = _split(node)
            return read.unknown(node) if parts is None else reader(parts, node)

        return read.common_value(result, read_branch)

    def first(reader: Callable[[Node | None], Value[T]]) -> Value[T]:
        return across_branches(
            lambda parts, _: read.common_value(next(iter(parts[0]), None), reader)
        )

    setup.optimizer_count = across_branches(lambda parts, node: Known(len(parts[0]), node.at))
    setup.scheduler_count = across_branches(lambda parts, node: Known(len(parts[1]), node.at))
    setup.code_schedule = across_branches(lambda parts, _: _schedule(next(iter(parts[1]), None)))
    setup.scheduler_interval = across_branches(lambda parts, _: _interval(parts[1]))
    if isinstance(result, Map) and not is_none(result.node("lr_scheduler")):
        for key in filter(result.slots.__contains__, _SCHEDULER_OPTIONS):
            setup.misplaced_scheduler_options.values[key] = read.setting(result.get(key))
    setup.code_optimizer = first(optimizers.describe)
    setup.code_optimizer_runs_on_cpu = first(optimizers.runs_on_cpu)


def _schedule(node: Node | None) -> Value[str]:
    scheduler = node.node("scheduler") if isinstance(node, Map) else node
    if scheduler is None:
        return ABSENT
    return (
        Known(scheduler.name, scheduler.at)
        if isinstance(scheduler, Instance)
        else read.unknown(scheduler)
    )


def _interval(schedulers: list[Node]) -> Value[str]:
    if not schedulers or isinstance(schedulers[0], Instance):
        return Known("epoch") if schedulers else ABSENT
    return or_default(read.value(read.lookup(schedulers[0], "interval"), read.text), "epoch")


def _split(node: Node) -> _Parts | None:
    """Return the optimizers and the schedulers, or None if their number is unknown."""
    if optimizers.is_optimizer(node):
        return [node], []
    if not isinstance(node, Map | Seq) or not node.exact:
        return None
    if isinstance(node, Map):
        found: list[Entry | None] = [node.get("optimizer"), node.get("lr_scheduler")]
        optimizer, scheduler = ([entry.node] if entry else [] for entry in found)
        return optimizer, scheduler
    items = node.items
    if len(items) == 2 and isinstance(items[0], Seq):
        listed = items[1] if isinstance(items[1], Seq) else Seq(None, [items[1]])
        if not (items[0].exact and listed.exact) or isinstance(items[1], UnknownNode):
            return None
        return items[0].items, listed.items
    if len(items) == 1 and not isinstance(items[0], Map):
        return items, []
    parts = [None if isinstance(item, Seq) else _split(item) for item in items]
    if None in parts:
        return None
    return [o for p in parts if p for o in p[0]], [s for p in parts if p for s in p[1]]
