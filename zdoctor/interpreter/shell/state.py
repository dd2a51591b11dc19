"""The variables, arguments and working directory of one shell, and the merging of branches."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from zdoctor.interpreter.shell.text import HOLE, Hole, Holes, Piece, Text, joined
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

Jump = Literal["exit", "return", "break", "continue"]


class Variable(NamedTuple):
    """Every variable is an array: an ordinary one has a single item, and an unset one has none."""

    items: list[Text]
    # None for one that the scheduler sets.
    at: Location | None
    is_exported: bool = False


class Submission(NamedTuple):
    """A script that is given to `sbatch`."""

    # Each `#SBATCH` line, with its location and whether a command comes before it.
    directives: tuple[tuple[str, Location, bool], ...]
    # The flags on sbatch's own command line, and that command if the script has one.
    flags: tuple[Node, ...] = ()
    at: Location | None = None


class State:
    """All that a subshell inherits."""

    def __init__(self, script: str) -> None:
        self.script = script
        self.variables: dict[str, Variable] = {}
        self.arguments: list[Text] = []
        # True if the user may pass more arguments than `arguments`.
        self.has_open_arguments = False
        self.working_dir = os.curdir
        # False after a `cd` to a folder that is unknown, or that is not on this machine.
        self.is_dir_known = True
        # The wrapper command that started this shell, such as `srun --ntasks 2`.
        self.under: list[Text] = []
        self.submission = Submission(())
        self.exports_all = False
        # True once an unreadable file is sourced, which may export any variable.
        self.after_unread_source = False
        # Set while the statements after `exit` and its kin are being skipped.
        self.jump: Jump | None = None

    def copy(self) -> State:
        other = State.__new__(State)
        vars(other).update(vars(self), variables=dict(self.variables))
        return other

    def assign(self, name: str, items: list[Text], at: Location, exports: bool = False) -> None:
        before = self.variables.get(name)
        exports = exports or self.exports_all or (before is not None and before.is_exported)
        self.variables[name] = Variable(items, at, exports)


def merge(
    outcomes: list[State],
    is_first_likely: bool,
    holes: Holes,
    hole: Callable[[str, Location], Text],
) -> State:
    """Return the state after one of several branches. Where they disagree, it has a hole.

    `is_first_likely` says that the first branch runs unless the user supplies an input. Its value
    then stands if the others only add to it, as they do with an optional flag.
    """
    merged, *others = outcomes
    for name in {name: None for outcome in outcomes for name in outcome.variables}:
        first = merged.variables.get(name)
        if all(other.variables.get(name) is first for other in others):
            continue
        versions = [outcome.variables.get(name) for outcome in outcomes]
        own, *rest = ("\0".join(map(joined, each.items)) if each else "" for each in versions)
        given = [each for each in versions if each]
        if is_first_likely and all(
            text.startswith(own) or not holes.without_missing(text) for text in rest
        ):
            continue
        is_exported = any(each.is_exported for each in given)
        if first and len(given) == len(versions) and all(text == own for text in rest):
            merged.variables[name] = first._replace(is_exported=is_exported)
        else:
            at = max(each.at or Location("") for each in given)
            values = [each.items if each else [] for each in versions]
            items = _with_optional_flags(values, Hole(name, at, ()), holes) or [hole(name, at)]
            merged.variables[name] = Variable(items, at, is_exported)
    for other in others:
        if [*map(joined, other.arguments)] != [*map(joined, merged.arguments)]:
            at = next(word[0].at for word in (*merged.arguments, *other.arguments))
            merged.arguments = merged.arguments if is_first_likely else [hole("@", at)]
        merged.is_dir_known &= other.is_dir_known and other.working_dir == merged.working_dir
        merged.after_unread_source |= other.after_unread_source
    return merged


def _with_optional_flags(values: list[list[Text]], hole: Hole, holes: Holes) -> list[Text] | None:
    """If the values differ only in the flags at their ends, keep the rest and name those flags."""
    is_string = all(len(items) == 1 for items in values)
    # A string is compared piece by piece, and an array item by item.
    units = [[[piece] for piece in items[0]] for items in values] if is_string else values
    columns = zip(*units, strict=False)
    equal = [len({*map(joined, column)}) == 1 for column in columns]
    size = [*equal, False].index(False)
    common = units[0][:size]
    start = "".join(map(joined, common)) if is_string else ""
    flags: list[str] = []
    for each in units:
        ending = ("" if is_string else " ").join(map(joined, each[size:]))
        if start[-1:].strip() and ending[:1].strip():
            return None
        takes_value = False
        for word in ending.split():
            flag = re.match(r"--[A-Za-z][\w.-]*(?==|$)", word)
            if flag and not HOLE.search(flag[0]):
                flags.append(flag[0])
            elif not takes_value:
                return None
            takes_value = flag is not None and "=" not in word
    if not flags:
        return None
    optional = holes.create(hole._replace(flags=tuple(dict.fromkeys(flags))))
    if is_string:
        space = [Piece(" ", hole.at)] * bool(start[-1:].strip())
        return [[piece for unit in common for piece in unit] + space + optional]
    return [*common, optional]
