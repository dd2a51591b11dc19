"""Describes a rule's edits to a JSON or YAML file. `zdoctor.fixes` applies them to the text."""

from __future__ import annotations

import json
import re
from typing import Literal, NamedTuple

from zdoctor.model.ranges import is_usable
from zdoctor.model.values import Location

# Whether a rule's fixes are safe: always, never, or depending on the finding.
Applicability = Literal["safe", "unsafe", "safe or unsafe"]
Action = Literal["assign", "put", "beside", "remove", "move", "unite", "repair"]
_SUFFIXES = (".json", ".hjson", ".jsonc", ".yaml", ".yml")


class Number(str):
    """A number as the user wrote it, plus the dot and sign that YAML needs with an exponent."""

    def __new__(cls, written: object) -> Number:
        parts = re.fullmatch(r"(-?\d+)(\.\d+)?[eE]([-+]?)(\d+)", text := str(written))
        if parts:
            text = f"{parts[1]}{parts[2] or '.0'}e{parts[3] or '+'}{parts[4]}"
        return super().__new__(cls, text)


class Edit(NamedTuple):
    """One change to one key. Create it with the functions below."""

    action: Action
    at: Location | None
    # The key that must be at `at`, with its parent sections where they matter.
    key: str = ""
    to: str = ""
    # Encoded as JSON, so that true differs from 1 and a section is hashable.
    value: str = ""


class Autofix(NamedTuple):
    """The edits that `--fix` makes for one finding."""

    # Such as "rename stge to stage".
    description: str
    # Applied in order, and either all or none.
    edits: tuple[Edit, ...]
    # True if numerics, memory use and checkpoints stay as the files specify.
    is_safe: bool

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(edit.at.path for edit in self.edits if edit.at))


def autofix(description: str, *edits: Edit, safe: bool = False) -> Autofix | None:
    """Return a fix made of these edits, or None if one of them cannot or must not be made.

    An edit must be in a JSON or YAML file, and write no value that a job cannot train with.
    """
    return Autofix(description, edits, safe) if edits and all(map(_is_allowed, edits)) else None


def _is_allowed(edit: Edit) -> bool:
    if not (edit.at and edit.at.path.lower().endswith(_SUFFIXES)):
        return False
    return not edit.value or is_usable(edit.to or edit.key, json.loads(edit.value))


def assign(at: Location | None, key: str, value: object) -> Edit:
    """Set the key at `at` to `value`."""
    return Edit("assign", at, key.rpartition(".")[2], value=literal(value))


def put(section: Location | None, dotted: str, value: object) -> Edit:
    """Set a dotted key under the section at `section`, creating missing sections."""
    return Edit("put", section, to=dotted, value=literal(value))


def put_beside(at: Location | None, key: str, new: str, value: object) -> Edit:
    """Set the key `new` in the section that holds the key at `at`."""
    return Edit("beside", at, key, new, literal(value))


def remove(at: Location | None, key: str) -> Edit:
    """Delete the key at `at`."""
    return Edit("remove", at, key.rpartition(".")[2])


def move(at: Location | None, dotted: str, to: str) -> Edit:
    """Rename a key or move it to another section. Drop it if `to` already has its value."""
    return Edit("move", at, dotted, to)


def unite(last: Location | None, key: str) -> Edit:
    """Merge a duplicate key: keep the last value, or join the two sections."""
    return Edit("unite", last, key.rpartition(".")[2])


def repair(at: Location, drops_comments: bool) -> Edit:
    """Correct the syntax errors in a file that cannot be parsed."""
    return Edit("repair", Location(at.path), value=literal(drops_comments))


def literal(value: object) -> str:
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
