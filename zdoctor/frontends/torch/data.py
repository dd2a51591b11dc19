"""Tracks DataLoaders, and whether each rank gets different data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.datasets import RANDOM, TENSOR, is_same_on_all_ranks
from zdoctor.frontends.torch.model_tags import FromLoader, taints
from zdoctor.frontends.torch.ranks import record_local_as_global
from zdoctor.frontends.torch.samplers import (
    is_plain_sampler,
    is_torchs,
    mark_if_made_anew,
    reshuffles_by_epoch,
    sampler_of,
)
from zdoctor.interpreter.python.heap import either
from zdoctor.interpreter.python.objects import Arguments, Class, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import BATCH, RANK, UnknownIterable, tainted, taints_of
from zdoctor.model.setup import Loader
from zdoctor.model.values import Known, Unknown, Value, all_equal, known_or
from zdoctor.parsers.tree import Node, Scalar, UnknownNode, is_none

# The taint of a loader that a framework has sharded, and of values computed from it.
PREPARED = "<prepared>"
FLOAT32 = "float32"
_TENSOR_FACTORY = re.compile(r"torch\.(arange|from_numpy|linspace|ones|rand\w*|tensor|zeros)")
_SHUFFLES = ("torch.randperm", "numpy.random.permutation", "numpy.random.shuffle", "random.shuffle")
_SPLITS = {"random_split": ("generator", 2), "train_test_split": ("random_state", None)}


class DataStub(PackageStub):
    """Taints DataLoaders and new tensors, and records random splits that have no generator."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def call(self, name: str, arguments: Arguments) -> Node | None:
        last = name.rpartition(".")[2]
        if last in _SPLITS and name.startswith(("torch.", "sklearn.")):
            shuffles = truth(arguments.node("shuffle") or Scalar(True))
            if shuffles and is_none(arguments.node(*_SPLITS[last])):
                self._program.record("split-data", last, arguments.at)
        elif name in _SHUFFLES and is_none(arguments.node("generator")):
            self._record_shuffle(name, arguments)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        is_fresh = (
            isinstance(owner, Instance)
            and owner.name == "default_rng"
            and not owner.arguments.nodes()
        )
        if is_fresh and name in ("permutation", "shuffle"):
            self._record_shuffle(f"default_rng().{name}", arguments)
        return None

    def _record_shuffle(self, name: str, arguments: Arguments) -> None:
        """Record a shuffle inside Lightning's `setup` hook, where it counts as a data split."""
        if "setup" in self._program.interpreter.context.within:
            self._program.record("split-data", name, arguments.at)

    def constructed(self, instance: Instance) -> None:
        given = instance.arguments
        if instance.cls.name.startswith("torch.rand") and not given.node("generator"):
            tainted(instance, RANDOM)
        if _TENSOR_FACTORY.fullmatch(instance.cls.name):
            tainted(instance, TENSOR)
        if instance.cls.name in ("torch.rand", "torch.randn") and not given.node("dtype"):
            tainted(instance, FLOAT32)
        if instance.name == "DistributedSampler":
            record_local_as_global(instance.name, given.entry("rank", 2), self._program)
            mark_if_made_anew(instance, self._program.interpreter.context.loops)
        if is_loader(instance):
            tainted(instance, BATCH, FromLoader(instance))
            sampler, shuffle = given.node("sampler", 3), given.entry("shuffle", 2)
            if (
                isinstance(sampler, Instance)
                and sampler.is_constructed
                and shuffle
                and truth(shuffle.node)
            ):
                self._program.record("make-loader", "shuffle", shuffle.at, sampler_at=sampler.at)


def is_loader(node: Node | None) -> bool:
    return isinstance(node, Instance) and any(
        name.startswith("torch") and name.endswith("DataLoader") for name in node.externals
    )


def prepared(loader: Node) -> Node:
    """Return a copy of `loader` that is tainted as sharded across the ranks by a framework."""
    if isinstance(loader, UnknownNode) and loader.options:
        return either([option and prepared(option) for option in loader.options], loader.at)
    if isinstance(loader, UnknownNode) and taints(FromLoader, loader):
        # The value is no longer known to be that loader, and must not pass for it unprepared.
        return tainted(UnknownNode(loader.at, loader.needs), BATCH, PREPARED)
    if not (isinstance(loader, Instance) and is_loader(loader)):
        return loader
    copy = Instance(loader.cls, loader.at)
    copy.arguments, copy.taints = (
        loader.arguments,
        loader.taints - {FromLoader(loader)} | {PREPARED, FromLoader(copy)},
    )
    return copy


def is_split(loader: Instance) -> bool:
    """Return whether the loader's own arguments show that each rank gets different batches."""
    has_sampler = not is_none(sampler_of(loader))
    return has_sampler or bool(loader.taints & {PREPARED, RANK})


def source_of(node: Node) -> Node:
    """Return the iterable underneath wrappers such as `enumerate`."""
    while isinstance(node, UnknownIterable):
        node = node.source
    return node


def describe(loader: Node | None, program: Program) -> Value[Loader]:
    """Return the `Loader` record that rules see for a training DataLoader."""
    if not (isinstance(loader, Instance) and is_loader(loader)):
        return Unknown("the training DataLoader, which could not be identified")
    given = loader.arguments
    size, batches = given.entry("batch_size", 1), given.node("batch_sampler", 4)
    batch_size = read.value(size, read.integer)
    is_batched: Value[bool] = Known(True)
    if is_torchs(batches, "BatchSampler"):
        batch_size = read.value(batches.arguments.entry("batch_size", 1), read.integer)
    elif not is_none(batches):
        batch_size = Unknown("the training DataLoader's batch size, which its batch_sampler sets")
    elif size is None:
        batch_size = Known(1, loader.at)
    elif is_none(size.node):
        is_batched = Known(False, size.at)

    sampler, dataset = sampler_of(loader), given.node("dataset", 0) or UnknownNode(loader.at)
    reshuffles = read.common_value(sampler, reshuffles_by_epoch)
    is_iterable = isinstance(dataset, Instance) and any(
        n.endswith("IterableDataset") for n in dataset.externals
    )
    is_plain = read.common_value(sampler, is_plain_sampler) == Known(True)
    if is_torchs(sampler, "WeightedRandomSampler"):
        # It draws its own samples on each rank, which are the same only under a shared seed.
        is_seeded = any(action.kind == "seed" for action in program.actions)
        is_plain = is_seeded and is_none(sampler.arguments.node("generator", 3))
    is_custom_batch_sampler = (
        isinstance(batches, Instance)
        and isinstance(batches.cls, Class)
        and not any(n.endswith(".BatchSampler") for n in batches.externals)
    )
    takes_sampler = isinstance(batches, Instance) and (
        batches.node("sampler") or batches.method("sampler")
    )
    own_batches_at = (
        batches.at if batches and is_custom_batch_sampler and not takes_sampler else None
    )
    is_plain &= is_none(given.node("worker_init_fn")) or not is_iterable
    is_same = (
        is_plain
        and (is_none(batches) or is_torchs(batches, "BatchSampler"))
        and RANK not in taints_of(*given.nodes())
    )
    in_order = is_none(sampler) or is_torchs(sampler, "SequentialSampler")
    is_shuffled = not in_order or truth(given.node("shuffle", 2) or Scalar(False)) is not False
    same = is_same_on_all_ranks(dataset, program, is_shuffled) if is_same else Known(False)
    return Known(
        Loader(
            loader.at,
            batch_size,
            is_batched,
            reshuffles,
            is_iterable,
            same,
            PREPARED in loader.taints,
            own_batches_at,
        ),
        loader.at,
    )


def describe_any(loaders: Sequence[Node], program: Program) -> Value[Loader]:
    """Describe a loader that is one of `loaders`. What they disagree on is unknown."""
    first, *others = (known_or(describe(loader, program), None) for loader in loaders)
    needs = Unknown(f"to know which DataLoader trains, such as the one at {first.at}")

    def common(name: str) -> Value[Any]:
        values = [getattr(each, name) for each in (first, *others)]
        return values[0] if all_equal(values) else needs

    fields = ("batch_size", "is_batched", "reshuffles_by_epoch", "is_same_on_all_ranks")
    if any(
        (each.is_iterable, each.is_prepared) != (first.is_iterable, first.is_prepared)
        for each in others
    ):
        return needs
    return Known(first._replace(**{name: common(name) for name in fields}), first.at)
