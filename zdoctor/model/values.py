"""A setting is Known, Absent, Auto or Unknown, and remembers where it was written."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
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

    `origin` is where its value was written, which differs when a variable carries it. `lost`
    holds the values that it overrode.
    """

    value: T
    at: Location | None = None
    origin: Location | None = None
    lost: tuple[Known[object], ...] = field(default=(), compare=False)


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
        return Known(change(value.value), value.at, value.origin, value.lost)
    return value


def or_default(value: Value[U], default: U) -> Value[U]:
    return Known(default) if isinstance(value, Absent) else value


def first_set(*values: Value[U]) -> Value[U]:
    """The first that is not absent. It remembers the stated ones that it beats."""
    stated: list[Value[U]] = [value for value in values if not isinstance(value, Absent)]
    winner, *losers = stated or [ABSENT]
    if not isinstance(winner, Known):
        return winner
    lost = [each for each in losers if isinstance(each, Known) and each.at]
    return Known(winner.value, winner.at, winner.origin, (*winner.lost, *lost))
