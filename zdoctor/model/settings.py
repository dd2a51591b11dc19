"""A config, a command line or a call's arguments, as values under dotted keys."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value

T = TypeVar("T")

_TRUTH = {
    **dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "0", "f", "n"), False),
}


class Section(NamedTuple):
    """The value of a key that holds further keys."""

    names: tuple[str, ...]

    def __bool__(self) -> bool:
        return bool(self.names)


class Settings:
    """Values by dotted key. `settings["a.b"]` is ABSENT, or Unknown if the key may be hidden."""

    def __init__(self, at: Location | None = None, **values: Value[object]) -> None:
        self.at, self.values = at, values
        # Sections that may hold keys which are only known at run time. The top level is "".
        self.unseen: dict[str, Unknown] = {}

    def __getitem__(self, key: str) -> Value[object]:
        if key in self.values:
            return self.values[key]
        while key:
            key = key.rpartition(".")[0]
            if key in self.unseen:
                return self.unseen[key]
            if key in self.values:
                break
        return ABSENT

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def number(self, key: str) -> Value[float]:
        """Return the value as a float, or Unknown if it is not one."""
        return self._typed(key, number)

    def integer(self, key: str) -> Value[int]:
        """Return the value as an int, or Unknown if it is not one."""
        return self._typed(key, integer)

    def flag(self, key: str) -> Value[bool]:
        """Return the value as a bool, or Unknown if it is not one."""
        return self._typed(key, flag)

    def text(self, key: str) -> Value[str]:
        """Return the value as a string."""
        return self._typed(key, str)

    def _typed(self, key: str, convert: Callable[[object], T | None]) -> Value[T]:
        found = self[key]
        if not isinstance(found, Known):
            return found
        if (result := convert(found.value)) is None:
            return Unknown(f"a valid value at {found.origin or found.at}")
        return Known(result, found.at, found.origin, found.lost)


def number(raw: object) -> float | None:
    try:
        return float(raw) if isinstance(raw, int | float | str) else None
    except (ValueError, OverflowError):
        return None


def integer(raw: object) -> int | None:
    result = number(raw)
    return int(result) if result is not None and result.is_integer() else None


def flag(raw: object) -> bool | None:
    return _TRUTH.get(str(raw).lower()) if isinstance(raw, int | str) else None
