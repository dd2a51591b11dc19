"""Autofixes that many rules share: change, add or remove one setting, or correct a typo.

A function that builds an autofix returns None if the setting is not in a JSON or YAML file.
"""

from __future__ import annotations

from collections.abc import Iterable

from zdoctor.model.autofix import Autofix, assign, autofix, literal, put, put_beside, remove
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Location, Value

# These frameworks generate a DeepSpeed config when the user passes none.
_GENERATES_CONFIG = ("lightning", "fabric", "accelerate", "transformers")


def location_of(value: Value[object]) -> Location | None:
    """Return the location of a setting, or None if it is a default, absent or unknown."""
    return getattr(value, "at", None)


def set_value(value: Value[object], key: str, to: object, safe: bool = False) -> Autofix | None:
    """Return a fix that sets the existing `key`, which holds `value`, to `to`."""
    return autofix(f"set {key} to {literal(to)}", assign(location_of(value), key, to), safe=safe)


def remove_key(value: Value[object], key: str, safe: bool = False) -> Autofix | None:
    """Return a fix that removes `key`, which holds `value`."""
    return autofix(f"remove {key}", remove(location_of(value), key), safe=safe)


def add_beside(
    value: Value[object], key: str, new: str, to: object, safe: bool = False
) -> Autofix | None:
    """Return a fix that sets the key `new` to `to`, in the section that has `key`."""
    return autofix(
        f"set {new} to {literal(to)}", put_beside(location_of(value), key, new, to), safe=safe
    )


def config_root(setup: Setup, dotted: str) -> Location | None:
    """Return where the DeepSpeed config starts, or None if `dotted` must not be added to it.

    A generated config cannot be edited. Nor is the key added while an unknown key may be a
    misspelled or misplaced form of it, because the user's value would then be lost for good.
    """
    generates_config = setup.framework in _GENERATES_CONFIG or setup.accelerate.at is not None
    if generates_config and setup.config_given_at is None:
        return None
    names = dotted.split(".")
    for unknown in setup.stray_keys:
        if unknown.belongs_in == names[0] or nearest(unknown.name, names):
            return None
    return setup.deepspeed.at


def set_in_config(setup: Setup, dotted: str, to: object, safe: bool = False) -> Autofix | None:
    """Return a fix that sets a dotted key in the DeepSpeed config, adding it if it is missing."""
    edit = put(config_root(setup, dotted), dotted, to)
    return autofix(f"set {dotted} to {literal(to)}", edit, safe=safe)


def correct_typo(name: str, valid: Iterable[str]) -> str | None:
    """Return the valid name that `name` is a typo of, or None unless exactly one is closest."""
    for max_edits in (0, 1, 2):
        if candidates := {
            each for each in valid if _is_typo(max_edits, _normalize(name), _normalize(each))
        }:
            return candidates.pop() if len(candidates) == 1 else None
    return None


def _normalize(name: str) -> str:
    return "".join(filter(str.isalnum, name[:100].lower()))


def _is_typo(max_edits: int, one: str, other: str) -> bool:
    if not max_edits or [*filter(str.isdigit, one)] != [*filter(str.isdigit, other)]:
        return one == other
    # Two substitutions turn "min" into "max", so two edits count only if the length changes.
    if max_edits == 2 and (len(one) == len(other) or len(other) < 10):
        return False
    return len(other) >= 4 and _within_edit_distance(max_edits, one, other)


def _within_edit_distance(max_edits: int, one: str, other: str) -> bool:
    """Return whether `max_edits` insertions, deletions, substitutions or swaps are enough."""
    while one and one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    if one == other or not max_edits:
        return one == other
    remainders = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    remainders += [(one[2:], other[2:])] * (one[:2] == other[1::-1])
    return any(_within_edit_distance(max_edits - 1, *pair) for pair in remainders)


def fix_typo(at: Location | None, key: str, name: str, valid: Iterable[str]) -> Autofix | None:
    """Return a fix for a misspelled value. It is safe, since the framework rejects the typo."""
    if corrected := correct_typo(name, valid):
        return autofix(f"change {name} to {corrected}", assign(at, key, corrected), safe=True)
    return None
