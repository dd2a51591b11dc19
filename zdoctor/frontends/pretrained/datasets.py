"""Tracks which datasets of the `datasets` package are streamed."""

from __future__ import annotations

from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.model_tags import taints
from zdoctor.interpreter.python.objects import Class, Instance, PackageStub
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.values import ABSENT, Known, Location, Value, or_default
from zdoctor.parsers.tree import Entry, UnknownNode

# The constructors that read all rows of what they are given.
_MATERIALIZES = ("Dataset.from_list", "Dataset.from_generator", "Dataset.from_dict")


class Source(NamedTuple):
    """Taint: the value comes from the call of `load_dataset` at `at`."""

    at: Location | None
    is_streamed: Value[bool]


class DatasetStub(PackageStub):
    """Taints the result of `load_dataset`, and so every split and transformation of it."""

    def __init__(self, program: Program) -> None:
        pass

    def constructed(self, instance: Instance) -> None:
        name = instance.cls.name
        if not name.startswith("datasets."):
            return
        if name.endswith(".load_dataset"):
            switch = read.value(instance.arguments.entry("streaming"), read.flag)
            tainted(instance, Source(instance.at, or_default(switch, False)))
        elif name.endswith(_MATERIALIZES):
            instance.taints -= {*taints(Source, instance)}
            tainted(instance, Source(instance.at, Known(False)))


def is_streamed(entry: Entry | None) -> Value[bool]:
    """Return whether the dataset is an iterable without a length."""
    if entry is None:
        return ABSENT
    node = entry.node
    if isinstance(node, Instance) and isinstance(node.cls, Class):
        if node.method("__len__"):
            return Known(False, entry.at)
        if all(name.endswith(".IterableDataset") for name in node.externals or [""]):
            return Known(True, entry.at, node.at)
        return read.unknown(node)
    answers = [source.is_streamed for source in taints(Source, node)]
    is_direct = not (isinstance(node, UnknownNode) and node.options) and (
        not isinstance(node, Instance) or node.cls.name.startswith("datasets.")
    )
    if is_direct and len({getattr(each, "value", each) for each in answers}) == 1:
        return answers[0]
    return read.unknown(node)
