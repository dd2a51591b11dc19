"""What a rule would change in a JSON or YAML file. `zdoctor.fixes` turns it into text."""

from __future__ import annotations

import json
import re
from typing import Literal, NamedTuple

from zdoctor.model.values import Location

# Whether a rule's fixes are safe: always, never, or by what it finds.
Applicability = Literal["safe", "unsafe", "safe or unsafe"]
Action = Literal["assign", "put", "beside", "remove", "move", "unite", "repair"]
_SUFFIXES = (".json", ".hjson", ".jsonc", ".yaml", ".yml")


class Number(str):
    """A number in its own spelling, but with the dot and sign that YAML wants by an exponent."""

    def __new__(cls, spelt: object) -> Number:
        parts = re.fullmatch(r"(-?\d+)(\.\d+)?[eE]([-+]?)(\d+)", text := str(spelt))
        if parts:
            text = f"{parts[1]}{parts[2] or '.0'}e{parts[3] or '+'}{parts[4]}"
        return super().__new__(cls, text)


class Edit(NamedTuple):
    """Made by the functions below."""

    action: Action
    at: Location | None
    # The key that must be at that place, with the sections above it where they matter.
    key: str = ""
    to: str = ""
    # As JSON, in which true is not 1 and a section can be hashed.
    value: str = ""


class Autofix(NamedTuple):
    # Such as "rename stge to stage".
    description: str
    # Made in order, and all or none.
    edits: tuple[Edit, ...]
    # Whether numerics, memory use and checkpoints stay as the files state them.
    is_safe: bool

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(edit.at.path for edit in self.edits if edit.at))


def autofix(description: str, *edits: Edit, safe: bool = False) -> Autofix | None:
    """There is no fix if an edit has no place, or one outside JSON and YAML."""
    if edits and all(edit.at and edit.at.path.lower().endswith(_SUFFIXES) for edit in edits):
        return Autofix(description, edits, safe)
    return None


def assign(at: Location | None, key: str, value: object) -> Edit:
    """Gives the key at `at` another value."""
    return Edit("assign", at, key.rpartition(".")[2], value=literal(value))


def put(section: Location | None, dotted: str, value: object) -> Edit:
    """Sets a key beneath the section that starts at `section`, and adds what is missing."""
    return Edit("put", section, to=dotted, value=literal(value))


def put_beside(at: Location | None, key: str, new: str, value: object) -> Edit:
    """Sets `new` in the section that has the key at `at`."""
    return Edit("beside", at, key, new, literal(value))


def remove(at: Location | None, key: str) -> Edit:
    return Edit("remove", at, key.rpartition(".")[2])


def move(at: Location | None, dotted: str, to: str) -> Edit:
    """Renames the key, or takes it to another section. If `to` has that value, it is dropped."""
    return Edit("move", at, dotted, to)


def unite(last: Location | None, key: str) -> Edit:
    """Leaves one of two equal keys: the last value, or two sections merged."""
    return Edit("unite", last, key.rpartition(".")[2])


def repair(at: Location, drops_comments: bool) -> Edit:
    """Corrects the slips of syntax in a file that cannot be parsed."""
    return Edit("repair", Location(at.path), value=literal(drops_comments))


def literal(value: object) -> str:
    return value if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)
