"""The status of a command, and the evaluation of `[ ... ]` and `[[ ... ]]`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zdoctor.interpreter.shell import patterns
from zdoctor.interpreter.shell.text import HOLE

# How sure a status is. DEFAULT holds for a script that is run without arguments, and the other
# branch is skipped. GUESS holds unless the user supplies an input, so that branch is read too.
CERTAIN, DEFAULT, GUESS = range(3)
_COMPARISONS = {f"-{op}": getattr(operator, op) for op in ("eq", "ne", "lt", "le", "gt", "ge")}


class Status(NamedTuple):
    """Whether a command succeeds, which is None if that is unknown."""

    succeeds: bool | None
    doubt: int = CERTAIN
    # The variables that were read as empty, and that the user may have to supply.
    empty: tuple[str, ...] = ()

    def negated(self) -> Status:
        return self if self.succeeds is None else self._replace(succeeds=not self.succeeds)


SUCCESS, FAILURE, UNKNOWN = Status(True), Status(False), Status(None)


def evaluate_test(
    words: Sequence[str], exists: Callable[[str], bool | None], has_patterns: bool = False
) -> bool | None:
    """Return the result of `[ words ]`, or None if it is unknown."""
    for joiner, decisive in (("-o", True), ("-a", False)):
        if len(words) > 3 and joiner in words[1:-1]:
            index = words.index(joiner, 1)
            answers = {
                evaluate_test(side, exists) for side in (words[:index], words[index + 1 :][:50])
            }
            return decisive if decisive in answers else None if None in answers else not decisive
    match words:
        case [one, "=" | "==" | "!=" as op, other]:
            same = patterns.match(one, other if has_patterns else patterns.escaped(other))
            return None if same is None else same != (op == "!=")
        case [one, op, other] if op in _COMPARISONS:
            if all(re.fullmatch(r"\s*-?\d{1,15}\s*", number) for number in (one, other)):
                return bool(_COMPARISONS[op](int(one), int(other)))
        case [text, "=~", regex] if not HOLE.search(f"{text} {regex}"):
            return search(text, regex)
        case ["!", *rest] if rest and rest[0] != "!":
            answer = evaluate_test(rest, exists)
            return None if answer is None else not answer
        case []:
            return False
        case [text] | ["-n", text]:
            return True if HOLE.sub("", text) else None if text else False
        case ["-z", text]:
            return False if HOLE.sub("", text) else None if text else True
        case ["-f" | "-e" | "-r" | "-s", path]:
            return exists(path)
    return None


def search(text: str, regex: str) -> bool | None:
    """Search with a regular expression that Python reads as POSIX does, and in bounded time."""
    repeats = sum(map(regex.count, "*+{"))
    required = [] if set(regex) & set("|[({") else re.findall(r"(?<!\\)\w+(?![*?])", regex)
    if not all(word in text for word in required):
        return False
    if len(regex) > 200 or regex.count("?") > 10:
        return None
    if re.search(r"\[[:\[]|\)[*+{]|\\[<>d]|\(\?", regex) or len(text) ** repeats > 10**6:
        return None
    try:
        return re.search(regex, text) is not None
    except (re.error, OverflowError):
        return None
