"""The fixes that many rules share: one setting changed, added or removed."""

from __future__ import annotations

from collections.abc import Iterable

from zdoctor.model.autofix import Autofix, assign, autofix, literal, put, put_beside, remove
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Location, Value

# Without a config of the user's, these make up their own.
_MAKE_A_CONFIG = ("lightning", "fabric", "accelerate", "transformers")


def place(value: Value[object]) -> Location | None:
    return getattr(value, "at", None)


def change(value: Value[object], key: str, to: object, safe: bool = False) -> Autofix | None:
    return autofix(f"set {key} to {literal(to)}", assign(place(value), key, to), safe=safe)


def drop(value: Value[object], key: str, safe: bool = False) -> Autofix | None:
    return autofix(f"remove {key}", remove(place(value), key), safe=safe)


def add_beside(
    value: Value[object], key: str, new: str, to: object, safe: bool = False
) -> Autofix | None:
    return autofix(f"set {new} to {literal(to)}", put_beside(place(value), key, new, to), safe=safe)


def config_root(setup: Setup, dotted: str) -> Location | None:
    """Where the DeepSpeed config starts, if `dotted` can be written into it.

    It cannot while a stray key may be meant for it, since that one would then lose for good.
    """
    is_made_up = setup.framework in _MAKE_A_CONFIG or setup.accelerate.at is not None
    if is_made_up and setup.config_given_at is None:
        return None
    names = dotted.split(".")
    for stray in setup.stray_keys:
        if stray.belongs_in == names[0] or nearest(stray.name, names):
            return None
    return setup.deepspeed.at


def in_config(setup: Setup, dotted: str, to: object, safe: bool = False) -> Autofix | None:
    edit = put(config_root(setup, dotted), dotted, to)
    return autofix(f"set {dotted} to {literal(to)}", edit, safe=safe)


def slip_of(name: str, valid: Iterable[str]) -> str | None:
    """The one valid name that differs from `name` by no more than a slip of the pen."""
    for reach in (0, 1, 2):
        if close := {each for each in valid if _is_within(reach, _letters(name), _letters(each))}:
            return close.pop() if len(close) == 1 else None
    return None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name[:100].lower()))


def _is_within(reach: int, one: str, other: str) -> bool:
    if not reach or [*filter(str.isdigit, one)] != [*filter(str.isdigit, other)]:
        return one == other
    # Two changed letters turn min into max, so those must add or take away.
    if reach == 2 and (len(one) == len(other) or len(other) < 10):
        return False
    return len(other) >= 4 and _takes_at_most(reach, one, other)


def _takes_at_most(slips: int, one: str, other: str) -> bool:
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    if one == other or not slips:
        return one == other
    ways = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    ways += [(one[2:], other[2:])] * (one[:2] == other[1::-1])
    return any(_takes_at_most(slips - 1, *way) for way in ways)


def respell(at: Location | None, key: str, name: str, valid: Iterable[str]) -> Autofix | None:
    """For a value that is refused as it stands."""
    if meant := slip_of(name, valid):
        return autofix(f"change {name} to {meant}", assign(at, key, meant), safe=True)
    return None
