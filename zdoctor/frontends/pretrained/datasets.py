"""Tracks the datasets of the `datasets` package: whether they are streamed, and their size."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.model_tags import taints
from zdoctor.frontends.workspace import References
from zdoctor.interpreter.python.objects import Arguments, Class, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth, unknown
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value, or_default
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, UnknownNode, one_or_many, text_of

# Taints: the value may have more rows than its source, or may not be a dataset of `datasets`.
_ENLARGED, _CONVERTED = "enlarged", "converted"
# The methods whose result has at most as many rows as the dataset.
_KEEPS_ROWS = {
    *("cast", "cast_column", "filter", "flatten", "map", "remove_columns", "rename_column"),
    *("rename_columns", "select_columns", "shard", "shuffle", "skip", "sort", "take"),
    *("train_test_split", "with_format", "with_transform", "add_column", "select"),
}
_MAX_COUNTED_BYTES = 200_000_000
_MAX_PARSED_BYTES = 20_000_000
_SIZE_NEEDED = Unknown("the number of training samples")


class Source(NamedTuple):
    """Taint: the value comes from the call of `load_dataset` at `at`."""

    at: Location | None
    is_streamed: Value[bool]
    # The local JSON, CSV or text files that hold all its rows. Empty if they are not known.
    files: tuple[Node, ...]


class DatasetStub(PackageStub):
    """Taints the result of `load_dataset`, and so every split and transformation of it."""

    def __init__(self, program: Program) -> None:
        """Nothing of the program is needed: a dataset's taints hold all that is known."""

    def constructed(self, instance: Instance) -> None:
        name, given = instance.cls.name, instance.arguments
        if name.startswith("datasets.") and name.endswith(".load_dataset"):
            switch = or_default(read.value(given.entry("streaming"), read.flag), False)
            tainted(instance, Source(instance.at, switch, _data_files(given)))
        elif instance.taints and taints(Source, instance):
            is_joined = name.endswith((".concatenate_datasets", ".interleave_datasets"))
            tainted(instance, _ENLARGED if is_joined else _CONVERTED)

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if not any(isinstance(taint, Source) for taint in owner.taints):
            return None
        is_batched = truth(arguments.node("batched") or Scalar(False)) is not False
        if name in _KEEPS_ROWS and not is_batched:
            return None
        mark = _ENLARGED if name in (*_KEEPS_ROWS, "repeat") else _CONVERTED
        return tainted(unknown(arguments.at, owner, *arguments.nodes()), mark)


def sample_counter(entry: Entry | None, references: References) -> Callable[[], Value[int]]:
    """Return a function that gives an upper bound on the dataset's rows, from its files."""
    source = _source(entry.node) if entry else None
    is_bounded = entry is not None and _ENLARGED not in entry.node.taints

    def count() -> Value[int]:
        if not (source and source.files and is_bounded):
            return _SIZE_NEEDED
        paths = [references.locate(file, "") for file in source.files]
        counts = [_count_rows(path) if isinstance(path, str) else None for path in paths]
        if None in counts:
            return _SIZE_NEEDED
        return Known(sum(filter(None, counts)), source.at, source.files[0].at)

    return count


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
    source = _source(node)
    return source.is_streamed if source else read.unknown(node)


def _source(node: Node) -> Source | None:
    """Return the one call of `load_dataset` that `node` is a split or a transformation of."""
    if isinstance(node, Instance):
        is_dataset = node.cls.name.startswith("datasets.")
    else:
        is_dataset = isinstance(node, UnknownNode) and not node.options
    sources = taints(Source, node)
    return (
        sources[0] if is_dataset and len(sources) == 1 and _CONVERTED not in node.taints else None
    )


def _data_files(given: Arguments) -> tuple[Node, ...]:
    files = given.node("data_files")
    if isinstance(files, Map):
        files = files.node("train")
    has_line_per_row = text_of(given.node("path", 0)) in ("json", "csv", "text")
    is_plain = not any(map(given.entry, ("field", "data_dir"))) and "+" not in (
        text_of(given.node("split")) or ""
    )
    listed = one_or_many(files) if getattr(files, "exact", True) else []
    return tuple(listed) if has_line_per_row and is_plain else ()


def _count_rows(path: str) -> int | None:
    """Return the number of lines in the file, or of items if it holds one JSON list."""
    try:
        size = os.path.getsize(path)
        if size > _MAX_COUNTED_BYTES or not path.endswith((".json", ".jsonl", ".csv", ".txt")):
            return None
        with open(path, "rb") as file:
            start = file.peek(100).lstrip()
            if path.endswith((".json", ".jsonl")) and not start.startswith(b"{"):
                # This also rejects a Git LFS pointer.
                return len(json.load(file)) if size <= _MAX_PARSED_BYTES else None
            return None if start.startswith(b"version https:") else sum(1 for _ in file)
    except (OSError, ValueError, TypeError, RecursionError):
        return None
