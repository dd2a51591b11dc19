"""Works out whether a dataset holds the same samples on every rank."""

from __future__ import annotations

import ast
import re

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.samplers import is_torchs
from zdoctor.interpreter.python.objects import (
    Class,
    External,
    Function,
    Instance,
)
from zdoctor.interpreter.python.taint import RANK, taints_of
from zdoctor.model.values import Known, Unknown, Value
from zdoctor.parsers.tree import Node, Seq, UnknownNode

# The taints of a tensor that is drawn from the global generator, and of any new tensor.
RANDOM, TENSOR = "random", "tensor"
_MENTIONS_RANK = re.compile(
    r"rank|world_size|replicas|process_index|num_processes|by_node|distributed", re.I
)
_MENTIONS_RANDOMNESS = re.compile(r"rand|shuffle|choice|multinomial", re.I)
_UNSHARDED_DATASETS = ("torch.", "torchvision.", "torchaudio.", "datasets.load_")


def is_same_on_all_ranks(
    dataset: Node, program: Program, is_shuffled: bool, depth: int = 3
) -> Value[bool]:
    """Return whether every rank gets the same samples from the dataset, in the same order."""
    held = [entry.node for _, entry in dataset.entries()] if isinstance(dataset, Instance) else []
    found = taints_of(dataset, *held)
    seeds = [action.details["by_rank"] for action in program.actions if action.kind == "seed"]
    has_sampler = any(is_torchs(each, "DistributedSampler") for each in held)
    is_seeded_alike = bool(seeds) and not any(seeds)
    is_drawn = (is_shuffled and any(seeds)) or (RANDOM in found and not is_seeded_alike)
    if RANK in found or has_sampler or is_drawn:
        return Known(False)
    for part in _inner_datasets(dataset) if depth else ():
        if (
            getattr(
                inner_answer := is_same_on_all_ranks(part, program, is_shuffled, depth - 1),
                "value",
                False,
            )
            is False
        ):
            return inner_answer
    if isinstance(dataset, Instance) and isinstance(dataset.cls, Class):
        names = _names_in(dataset.cls)
        # A seed shared by all ranks is only known to apply to torch's generator.
        draws = re.search("random|rng", names) or (
            _MENTIONS_RANDOMNESS.search(names) and not is_seeded_alike
        )
        # Where the index selects the sample, anything random is only an augmentation.
        is_sampled = (
            draws and (any(seeds) or "seed" not in names) and not _selects_by_index(dataset.cls)
        )
        if _MENTIONS_RANK.search(names) or is_sampled:
            return Known(False)
        if all(
            name.startswith(("torch.", "builtins.", "typing.", "abc."))
            for name in dataset.externals
        ):
            return Known(True, dataset.at, dataset.cls.at)
    elif (
        isinstance(dataset, Seq)
        or (type(dataset) is UnknownNode and TENSOR in found)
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
    """Return the attributes, imports and environment variables that a class's methods use.

    The names of their own variables do not count. From the functions that those methods call,
    only names that refer to ranks are included.
    """
    members = [e.node for base in cls.mro if isinstance(base, Class) for _, e in base.entries()]
    pending = [node for node in members if isinstance(node, Function)]
    names: list[str] = []
    for function in pending:
        for syntax in ast.walk(function.syntax):
            node = function.closure.node(syntax.id) if isinstance(syntax, ast.Name) else None
            name = _name_of(syntax, node)
            if name and (function in members or _MENTIONS_RANK.search(name)):
                names.append(name)
            if isinstance(node, Function) and node not in pending and len(pending) < 100:
                pending.append(node)
    return " ".join(names)


def _name_of(syntax: ast.AST, outer_value: Node | None) -> str | None:
    match syntax:
        case ast.Attribute(attr=name) | ast.alias(name=name) | ast.keyword(arg=str(name)):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Constant(value=str(name)) if name.isupper():
            return name
    if outer_value and RANK in outer_value.taints:
        return "rank"
    return outer_value.name if isinstance(outer_value, External) else None
