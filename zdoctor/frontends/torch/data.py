"""Tracks DataLoaders, samplers and datasets, and whether each rank gets different data."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any, TypeGuard

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.model_tags import FromLoader, taints
from zdoctor.frontends.torch.ranks import record_local_as_global
from zdoctor.interpreter.python.heap import either
from zdoctor.interpreter.python.objects import Arguments, Class, Function, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import BATCH, RANK, UnknownIterable, tainted, taints_of
from zdoctor.model.setup import Loader
from zdoctor.model.values import ABSENT, Known, Unknown, Value, known_or, or_default
from zdoctor.parsers.tree import Container, Node, Scalar, Seq, UnknownNode, is_none

# The taint of a loader that a framework has sharded, and of values computed from it.
PREPARED = "<prepared>"
FLOAT32 = "float32"
_RANDOM, _TENSOR = "random", "tensor"
# The taint of a sampler that a loop builds again, with a seed or a dataset of that iteration.
_MADE_ANEW = "made-anew"
_TENSOR_FACTORY = re.compile(r"torch\.(arange|from_numpy|linspace|ones|rand\w*|tensor|zeros)")
_MENTIONS_RANK = re.compile(
    r"rank|world_size|replicas|process_index|num_processes|by_node|distributed", re.I
)
_MENTIONS_RANDOMNESS = re.compile(r"rand|shuffle|choice|multinomial", re.I)
_UNSHARDED_DATASETS = ("torch.", "torchvision.", "torchaudio.", "datasets.load_")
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
            tainted(instance, _RANDOM)
        if _TENSOR_FACTORY.fullmatch(instance.cls.name):
            tainted(instance, _TENSOR)
        if instance.cls.name in ("torch.rand", "torch.randn") and not given.node("dtype"):
            tainted(instance, FLOAT32)
        if instance.name == "DistributedSampler":
            record_local_as_global(instance.name, given.entry("rank", 2), self._program)
            dataset, loops = given.node("dataset", 0), self._program.interpreter.context.loops
            is_old = isinstance(dataset, Container) and all(
                dataset.slots.created_at < loop.started_at for loop in loops
            )
            if loops and (given.node("seed", 4) or not is_old):
                tainted(instance, _MADE_ANEW)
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
    if _is_torchs(batches, "BatchSampler"):
        batch_size = read.value(batches.arguments.entry("batch_size", 1), read.integer)
    elif not is_none(batches):
        batch_size = Unknown("the training DataLoader's batch size, which its batch_sampler sets")
    elif size is None:
        batch_size = Known(1, loader.at)
    elif is_none(size.node):
        is_batched = Known(False, size.at)

    dataset = given.node("dataset", 0) or UnknownNode(loader.at)
    reshuffles = read.common_value(sampler_of(loader), _reshuffles_by_epoch)
    is_iterable = isinstance(dataset, Instance) and any(
        n.endswith("IterableDataset") for n in dataset.externals
    )
    is_plain = read.common_value(sampler_of(loader), _is_plain_sampler) == Known(True)
    if _is_torchs(sampler := sampler_of(loader), "WeightedRandomSampler"):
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
        and (is_none(batches) or _is_torchs(batches, "BatchSampler"))
        and RANK not in taints_of(*given.nodes())
    )
    same = _is_same_on_all_ranks(dataset, program) if is_same else Known(False)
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
        plain = [value.value if isinstance(value, Known) else value for value in values]
        return values[0] if all(each == plain[0] for each in plain) else needs

    fields = ("batch_size", "is_batched", "reshuffles_by_epoch", "is_same_on_all_ranks")
    if any(
        (each.is_iterable, each.is_prepared) != (first.is_iterable, first.is_prepared)
        for each in others
    ):
        return needs
    return Known(first._replace(**{name: common(name) for name in fields}), first.at)


def sampler_of(loader: Instance) -> Node | None:
    """Return the sampler that picks the loader's indices, also from inside a batch sampler."""
    sampler, batches = (
        loader.arguments.node("sampler", 3),
        loader.arguments.node("batch_sampler", 4),
    )
    outer = sampler if is_none(batches) else batches
    if not isinstance(outer, Instance) or _is_torchs(outer, "DistributedSampler"):
        return outer
    if _is_torchs(outer, "BatchSampler"):
        return outer.arguments.node("sampler", 0)
    held = (entry.node for _, entry in outer.entries())
    return next((node for node in held if _is_torchs(node, "DistributedSampler")), outer)


def _is_torchs(node: Node | None, *names: str) -> TypeGuard[Instance]:
    """Return whether `node` is an instance of one of these classes of torch, not of a subclass."""
    return isinstance(node, Instance) and node.cls.name.startswith("torch.") and node.name in names


def _is_plain_sampler(sampler: Node | None) -> Value[bool]:
    return Known(is_none(sampler) or _is_torchs(sampler, "RandomSampler", "SequentialSampler"))


def _reshuffles_by_epoch(sampler: Node | None) -> Value[bool]:
    if not _is_torchs(sampler, "DistributedSampler"):
        return ABSENT
    shuffles = or_default(read.value(sampler.arguments.entry("shuffle", 3), bool), True)
    if isinstance(shuffles, Known) and shuffles.value and _MADE_ANEW in sampler.taints:
        return Unknown(
            f"to know whether the sampler at {sampler.at} gets new data or a new seed each epoch"
        )
    return Known(shuffles.value, sampler.at) if isinstance(shuffles, Known) else shuffles


def _is_same_on_all_ranks(dataset: Node, program: Program, depth: int = 3) -> Value[bool]:
    """Return whether the dataset holds the same samples on every rank."""
    held = [entry.node for _, entry in dataset.entries()] if isinstance(dataset, Instance) else []
    found = taints_of(dataset, *held)
    seeds = [action.details["by_rank"] for action in program.actions if action.kind == "seed"]
    has_sampler = any(_is_torchs(each, "DistributedSampler") for each in held)
    if RANK in found or has_sampler or any(seeds) or (_RANDOM in found and not seeds):
        return Known(False)
    for part in _inner_datasets(dataset) if depth else ():
        if (
            getattr(inner_answer := _is_same_on_all_ranks(part, program, depth - 1), "value", False)
            is False
        ):
            return inner_answer
    if isinstance(dataset, Instance) and isinstance(dataset.cls, Class):
        names = _names_in(dataset.cls)
        # A seed shared by all ranks is only known to apply to torch's generator.
        draws = re.search("random|rng", names) or (_MENTIONS_RANDOMNESS.search(names) and not seeds)
        # Where the index selects the sample, anything random is only an augmentation.
        is_sampled = draws and "seed" not in names and not _selects_by_index(dataset.cls)
        if _MENTIONS_RANK.search(names) or is_sampled:
            return Known(False)
        if all(
            name.startswith(("torch.", "builtins.", "typing.", "abc."))
            for name in dataset.externals
        ):
            return Known(True, dataset.at, dataset.cls.at)
    elif (
        isinstance(dataset, Seq)
        or (type(dataset) is UnknownNode and _TENSOR in found)
        or (isinstance(dataset, Instance) and dataset.cls.name.startswith(_UNSHARDED_DATASETS))
    ):
        return Known(True, dataset.at)
    return Unknown(f"to know whether the dataset at {dataset.at} shards itself across the ranks")


def _selects_by_index(cls: Class) -> bool:
    """Return whether `__getitem__` looks something up by the index that it is given."""
    method = cls.find("__getitem__")
    if not isinstance(method, Function) or len(method.syntax.args.args) < 2:
        return False
    index, nodes = method.syntax.args.args[1].arg, list(ast.walk(method.syntax))
    is_replaced = any(
        isinstance(n, ast.Name) and n.id == index and isinstance(n.ctx, ast.Store) for n in nodes
    )
    keys = (n.slice for n in nodes if isinstance(n, ast.Subscript))
    return not is_replaced and any(getattr(key, "id", None) == index for key in keys)


def _inner_datasets(dataset: Node) -> list[Node]:
    """Return the datasets that `dataset` chains, mixes or packs."""
    if not isinstance(dataset, Instance):
        return []
    parts = [
        part
        for name, entry in dataset.entries()
        for part in _first_items(entry.node)
        if _is_dataset(part) or (type(part) is UnknownNode and "dataset" in str(name))
    ]
    # The attributes of torch's dataset wrappers are not visible, so use their first argument.
    return [*parts, *filter(_is_dataset, _first_items(dataset.arguments.node("datasets", 0)))]


def _first_items(node: Node | None) -> list[Node]:
    if isinstance(node, Seq):
        return node.items[:8]
    return [node] if node else []


def _is_dataset(node: Node) -> bool:
    return isinstance(node, Instance) and any(name.endswith("Dataset") for name in node.externals)


def _names_in(cls: Class) -> str:
    """Return the identifiers and short strings in a class's methods, joined by spaces.

    From the functions that those methods call, only names that refer to ranks are included.
    """
    members = [e.node for base in cls.mro if isinstance(base, Class) for _, e in base.entries()]
    pending = [node for node in members if isinstance(node, Function)]
    names: list[str] = []
    for function in pending:
        for syntax in ast.walk(function.syntax):
            name = (
                getattr(syntax, "id", None)
                or getattr(syntax, "attr", None)
                or getattr(syntax, "value", "")
            )
            if (
                isinstance(name, str)
                and len(name) < 40
                and (function in members or _MENTIONS_RANK.search(name))
            ):
                names.append(name)
            if isinstance(syntax, ast.Name) and (node := function.closure.node(syntax.id)):
                names += ["rank"] * (RANK in node.taints)
                if isinstance(node, Function) and node not in pending and len(pending) < 100:
                    pending.append(node)
    return " ".join(names)
