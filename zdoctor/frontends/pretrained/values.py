"""Reads the kinds of value that the arguments of models and adapters have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from zdoctor.frontends import read
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Auto, Known, Location, Unknown, Value, all_equal, convert
from zdoctor.parsers.tree import Entry, Node, Seq, is_none, text_of

T = TypeVar("T")

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
_DTYPES |= {"float": "float32", "fp32": "float32"}


def dtype(entry: Entry | None) -> Value[str]:
    """Read `torch.bfloat16`, "bfloat16" or "auto"."""
    name = convert(read.setting(entry), lambda raw: str(raw).removeprefix("torch."))
    return convert(name, lambda text: _DTYPES.get(text, text))


def names(entry: Entry | None) -> Value[tuple[str, ...] | str]:
    """Read a list of strings, or a single string."""

    def one(node: Node | None) -> Value[tuple[str, ...] | str]:
        assert entry is not None
        if node is None or is_none(node):
            return ABSENT
        if (text := text_of(node)) is not None:
            return Known(text, entry.at, node.at)
        if isinstance(node, Seq) and node.exact and all(map(text_of, node.items)):
            return Known(tuple(text_of(item) or "" for item in node.items), entry.at, node.at)
        return read.unknown(node)

    return read.common_value(entry.node, one) if entry else ABSENT


def agreed(values: Sequence[Value[T]], at: Location | None) -> Value[T]:
    """Return the value that several possible models share, or an unknown if they differ."""
    if all_equal(values):
        return values[0]
    unknown = next((each for each in values if isinstance(each, Unknown)), None)
    where = f" at {at.path}:{at.line}" if at else ""
    return unknown or Unknown(f"to know which model is trained{where}")


def unseen(why: Unknown) -> Settings:
    """Return settings in which every key is unknown."""
    settings = Settings()
    settings.unseen[""] = why
    return settings


def stated(value: Value[T]) -> Value[T]:
    """Return the value, with "auto" counted as not set."""
    return ABSENT if isinstance(value, Auto) else value
