"""Read the optimizers and schedulers that the user's code constructs."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.interpreter.python.objects import Function, Instance
from zdoctor.model.setup import Optimizer, Setup
from zdoctor.model.values import ABSENT, Known, Unknown, Value, convert
from zdoctor.parsers.tree import Map, Node, Seq, is_none, text_of

_PACKAGES = ("torch.", "deepspeed.", "transformers.", "apex.", "bitsandbytes.", "timm.", "torchao.")


def is_optimizer(node: Node | None) -> bool:
    """Return whether a value passed as an optimizer is certainly a single constructed object."""
    return isinstance(node, Instance) and node.is_constructed


def describe(node: Node | None) -> Value[Optimizer]:
    """Return the optimizer's class name, learning rate and other keyword arguments."""
    if node is None or is_none(node):
        return ABSENT
    if not (isinstance(node, Instance) and is_optimizer(node)):
        return read.unknown(node)
    arguments = node.arguments
    lr = read.value(arguments.entry("lr", 1), read.number)
    groups = arguments.node("params", 0)
    options = {str(key): read.data(entry.node) for key, entry in arguments.keywords.entries()}
    if isinstance(groups, Seq) and any(isinstance(group, Map) for group in groups.items):
        options["parameter groups"] = None
        if any(group.get("lr") for group in groups.items if isinstance(group, Map)):
            lr = Unknown(
                f"the learning rate, which the parameter groups at {groups.at} set individually"
            )
    for key in ("lr", "params", "model_params"):
        options.pop(key, None)
    is_from_torch = node.cls.name.startswith("torch.optim.")
    package = next(iter(node.externals), "").partition(".")[0]
    return Known(Optimizer(node.name, lr, options, is_from_torch, package), node.at)


def runs_on_cpu(node: Node | None) -> Value[bool]:
    """Return whether the optimizer is one of DeepSpeed's CPU optimizers."""
    if node is None or is_none(node):
        return ABSENT
    if isinstance(node, Instance) and is_optimizer(node):
        if any("CPUAdam" in name or "CPULion" in name for name in node.externals):
            return Known(True, node.at)
        if node.externals and all(name.startswith(_PACKAGES) for name in node.externals):
            return Known(False, node.at)
    return read.unknown(node)


def read_from_code(optimizer: Node | None, scheduler: Node | None, setup: Setup) -> None:
    """Record in `setup` the optimizer and the scheduler that a script passes to the engine."""
    if not is_none(optimizer):
        setup.code_optimizer = read.common_value(optimizer, describe)
        setup.code_optimizer_runs_on_cpu = read.common_value(optimizer, runs_on_cpu)
    if scheduler and not is_none(scheduler):
        is_certain = isinstance(scheduler, Instance | Function)
        setup.scheduler_count = Known(1, scheduler.at) if is_certain else read.unknown(scheduler)
        setup.code_schedule = convert(setup.scheduler_count, lambda _: _schedule_name(scheduler))


def _schedule_name(scheduler: Node) -> str:
    """Return the scheduler's class or function, or the name that `get_scheduler` is given."""
    name = str(getattr(scheduler, "name", ""))
    if isinstance(scheduler, Instance) and name in ("partial", "get_scheduler"):
        first = scheduler.arguments.node("name", 0) or scheduler
        return text_of(first) or str(getattr(first, "name", name)).rpartition(".")[2]
    return name
