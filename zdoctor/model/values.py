"""A setting is Known, Absent, Auto or Unknown, and remembers where it was written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class Location(NamedTuple):
    """A place in a file. Lines and columns count from 1."""

    path: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Known(Generic[T]):
    """`at` is where the setting is made, or None for a default.

    `origin` is where its value was written, which differs when a variable carries it.
    """

    value: T
    at: Location | None = None
    origin: Location | None = None


@dataclass(frozen=True)
class Absent:
    """Not set, and with no default."""


@dataclass(frozen=True)
class Auto:
    """`"auto"`: left for a wrapping framework to fill in."""

    at: Location | None = None


@dataclass(frozen=True)
class Unknown:
    """Only a run could tell. `needs` says what would decide it."""

    needs: str


Value = Known[T] | Absent | Auto | Unknown
ABSENT = Absent()


def convert(value: Value[T], change: Callable[[T], U]) -> Value[U]:
    """Apply `change` to a known value and keep its places."""
    if isinstance(value, Known):
        return Known(change(value.value), value.at, value.origin)
    return value


def or_default(value: Value[U], default: U) -> Value[U]:
    return Known(default) if isinstance(value, Absent) else value
