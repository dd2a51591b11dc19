"""Finds a DataLoader's sampler, and whether it splits and reshuffles the data."""

from __future__ import annotations

from typing import TypeGuard

from zdoctor.frontends import read
from zdoctor.interpreter.python.context import Loop
from zdoctor.interpreter.python.objects import Instance
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.values import ABSENT, Known, Unknown, Value, or_default
from zdoctor.parsers.tree import Container, Node, is_none

# The taint of a sampler that a loop builds again, with a seed or a dataset of that iteration.
_MADE_ANEW = "made-anew"


def mark_if_made_anew(sampler: Instance, loops: list[Loop]) -> None:
    dataset = sampler.arguments.node("dataset", 0)
    is_old = isinstance(dataset, Container) and all(
        dataset.slots.created_at < loop.started_at for loop in loops
    )
    if loops and (sampler.arguments.node("seed", 4) or not is_old):
        tainted(sampler, _MADE_ANEW)


def sampler_of(loader: Instance) -> Node | None:
    """Return the sampler that picks the loader's indices, also from inside a batch sampler."""
    batches = loader.arguments.node("batch_sampler", 4)
    outer = loader.arguments.node("sampler", 3) if is_none(batches) else batches
    if not isinstance(outer, Instance) or is_torchs(outer, "DistributedSampler"):
        return outer
    if is_torchs(outer, "BatchSampler"):
        return outer.arguments.node("sampler", 0)
    held = (entry.node for _, entry in outer.entries())
    return next((node for node in held if is_torchs(node, "DistributedSampler")), outer)


def is_torchs(node: Node | None, *names: str) -> TypeGuard[Instance]:
    """Return whether `node` is an instance of one of these samplers of torch.

    An instance of a subclass counts unless that has its own `__iter__`.
    """
    bases = node.externals if isinstance(node, Instance) and not node.method("__iter__") else ()
    return any(base.startswith("torch.") and base.rpartition(".")[2] in names for base in bases)


def is_plain_sampler(sampler: Node | None) -> Value[bool]:
    return Known(is_none(sampler) or is_torchs(sampler, "RandomSampler", "SequentialSampler"))


def reshuffles_by_epoch(sampler: Node | None) -> Value[bool]:
    if not is_torchs(sampler, "DistributedSampler"):
        return ABSENT
    shuffles = or_default(read.value(sampler.arguments.entry("shuffle", 3), bool), True)
    if isinstance(shuffles, Known) and shuffles.value and _MADE_ANEW in sampler.taints:
        return Unknown(
            f"to know whether the sampler at {sampler.at} gets new data or a new seed each epoch"
        )
    return Known(shuffles.value, sampler.at) if isinstance(shuffles, Known) else shuffles
