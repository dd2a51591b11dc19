"""The value of a setting: Known, Absent, Auto or Unknown, with the location that sets it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T", covariant=True)
U = TypeVar("U")
# How a guess, or something that is left out, makes an estimate err.
Direction = Literal["too-low", "too-high", "either"]


class Location(NamedTuple):
    """A position in a file. Lines and columns count from 1."""

    path: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"


class _Compared:
    """Compares by its fields, as a dataclass would. Importing `dataclasses` slows every check."""

    __slots__: tuple[str, ...] = ()

    def _fields(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in self.__slots__ if name != "lost")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._fields()))})"


class Known(_Compared, Generic[T]):
    """A known value. `at` is the location that sets it, or None for a default.

    `origin` is where its value was written, which differs if it comes through a variable. `lost`
    holds the values that it overrode.
    """

    __slots__ = ("at", "lost", "origin", "value")

    def __init__(
        self,
        value: T,
        at: Location | None = None,
        origin: Location | None = None,
        lost: tuple[Known[object], ...] = (),
    ) -> None:
        self.value: Final = value
        self.at, self.origin, self.lost = at, origin, lost


class Absent(_Compared):
    """Not set, and with no default."""

    __slots__ = ()


class Auto(_Compared):
    """`"auto"`: left for a wrapping framework to fill in."""

    __slots__ = ("at",)

    def __init__(self, at: Location | None = None) -> None:
        self.at = at


class Unknown(_Compared):
    """Cannot be determined from the files. `needs` names the missing information."""

    __slots__ = ("needs",)

    def __init__(self, needs: str) -> None:
        self.needs = needs


Value = Known[T] | Absent | Auto | Unknown
ABSENT = Absent()


def convert(value: Value[T], change: Callable[[T], U]) -> Value[U]:
    """Apply `change` to a known value and keep its locations."""
    if isinstance(value, Known):
        return Known(change(value.value), value.at, value.origin, value.lost)
    return value


def or_default(value: Value[U], default: U) -> Value[U]:
    return Known(default) if isinstance(value, Absent) else value


def known_or(value: Value[Any], default: Any) -> Any:
    return value.value if isinstance(value, Known) else default


def all_equal(values: Sequence[Value[object]]) -> bool:
    """Return whether the values are the same, wherever each was set."""
    return all(known_or(each, each) == known_or(values[0], values[0]) for each in values)


def first_set(*values: Value[U]) -> Value[U]:
    """Return the first value that is not absent, with the values that it overrides in `lost`."""
    stated: list[Value[U]] = [value for value in values if not isinstance(value, Absent)]
    winner, *losers = stated or [ABSENT]
    if not isinstance(winner, Known):
        return winner
    lost = [each for each in losers if isinstance(each, Known) and each.at]
    return Known(winner.value, winner.at, winner.origin, (*winner.lost, *lost))
