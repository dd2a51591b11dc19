"""The output of the small programs with which scripts compute paths and numbers.

Each function takes the arguments and the standard input, and returns None if it cannot tell.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from zdoctor.interpreter.shell.arithmetic import calculate
from zdoctor.interpreter.shell.conditions import search
from zdoctor.interpreter.shell.text import HOLE
from zdoctor.interpreter.shell.words import unescaped

_MAX_SEQUENCE = 1_000


def _lines(items: list[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def _option(words: list[str], letter: str) -> tuple[str | None, list[str]]:
    """Return the value of the option `-<letter>`, and the other words."""
    for index, word in enumerate(words):
        if word.startswith(f"-{letter}"):
            end = index + 1 + (len(word) == 2)
            return word[2:] or "".join(words[index + 1 : end]), words[:index] + words[end:]
    return None, words


def _dirname(words: list[str], _: str | None) -> str | None:
    path = words[-1].rstrip("/")
    # The working directory is kept relative, so its name is not at hand.
    if os.path.basename(path) in (os.curdir, os.pardir):
        return f"{path}/..\n"
    return None if HOLE.search(os.path.basename(path)) else f"{os.path.dirname(path) or '.'}\n"


def _basename(words: list[str], _: str | None) -> str | None:
    path, *suffix = [word for word in words if word != "--"]
    name = os.path.basename(path.rstrip("/"))
    is_unknown = name in (os.curdir, os.pardir) or HOLE.search(name) or path.startswith("-")
    return None if is_unknown else f"{name.removesuffix(''.join(suffix))}\n"


def _which(words: list[str], _: str | None) -> str:
    return f"{words[-1]}\n"


def _seq(words: list[str], _: str | None) -> str | None:
    separator, words = _option(words, "s")
    *first, last = map(int, words)
    start, step = (*first, 1, 1)[:2]
    numbers = range(start, last + (1 if step > 0 else -1), step)
    if len(numbers) > _MAX_SEQUENCE or any(map(HOLE.search, words)):
        return None
    return ("\n" if separator is None else separator).join(map(str, numbers)) + "\n"


def _expr(words: list[str], _: str | None) -> str | None:
    number = calculate(" ".join(words), lambda name: None) if len(words) > 1 else None
    return None if number is None else f"{number}\n"


def _bc(words: list[str], text: str | None) -> str | None:
    return None if words or text is None or "^" in text else _expr([text, ""], None)


def _printf(words: list[str], _: str | None) -> str | None:
    template, *values = words
    slots = len(re.findall("%[sd]", template))
    if template.startswith("-") or template.count("%") != slots or len(values) > 100:
        return None
    rounds = [values[n : n + slots] for n in range(0, len(values), slots)] if slots else [[]]
    template = unescaped(template).replace("%d", "%s")
    return "".join(template % (*given, *[""] * (slots - len(given))) for given in rounds)


def _wc(words: list[str], text: str | None) -> str | None:
    if text is None or HOLE.search(text):
        return None
    return {"-l": f"{text.count(chr(10))}\n", "-w": f"{len(text.split())}\n"}.get(" ".join(words))


def _head(words: list[str], text: str | None, is_tail: bool = False) -> str | None:
    found = re.fullmatch(r"(?:-n ?|-)([1-9]\d{0,3})", " ".join(words))
    if not found or text is None or HOLE.search(text):
        return None
    count = int(found[1])
    return _lines(text.splitlines()[-count:] if is_tail else text.splitlines()[:count])


def _tr(words: list[str], text: str | None) -> str | None:
    old, new = map(unescaped, words)
    if text is None or HOLE.search(text) or re.search(r".-.|\[", f"{old}\n{new}"):
        return None
    if old == "-d":
        return text.translate(dict.fromkeys(map(ord, new)))
    is_option = len(old) > 1 and old[0] == "-"
    return (
        None
        if is_option
        else text.translate(str.maketrans(old, (new + new[-1] * len(old))[: len(old)]))
    )


def _cut(words: list[str], text: str | None) -> str | None:
    separator, words = _option(words, "d")
    field, words = _option(words, "f")
    if words or text is None or HOLE.search(text) or not (separator and field and int(field) > 0):
        return None
    rows = (line.split(separator) for line in text.splitlines())
    return _lines(["".join(row[int(field) - 1 : int(field)] if row[1:] else row) for row in rows])


def _awk(words: list[str], text: str | None) -> str | None:
    separator, words = _option(words, "F")
    found = re.fullmatch(r"\s*\{\s*print\s+(?:NF|\$([1-9]))[\s;]*\}\s*", " ".join(words))
    if not found or text is None or HOLE.search(text) or len(separator or ",") > 1:
        return None
    rows = [
        line.split((separator and separator.strip()) or None) if line else []
        for line in text.splitlines()
    ]
    field = int(found[1] or 0)
    return _lines(["".join(row[field - 1 : field]) if field else str(len(row)) for row in rows])


def _grep(words: list[str], text: str | None) -> str | None:
    """Return the matching lines, even under `-q`."""
    *flags, pattern = words
    letters = set("".join(flags)) - {"-"}
    is_basic = not letters & {"E", "P"} and re.search(r"[+?(){}|]", pattern)
    if text is None or HOLE.search(f"{text} {pattern}") or letters - set("qEP") or is_basic:
        return None
    rows = text.splitlines()[:_MAX_SEQUENCE]
    answers = [search(row, pattern) for row in rows]
    is_unknown = None in answers or len(rows) == _MAX_SEQUENCE
    return (
        None if is_unknown else _lines([row for row, hit in zip(rows, answers, strict=True) if hit])
    )


_UTILITIES: dict[str, Callable[[list[str], str | None], str | None]] = {
    "awk": _awk,
    "basename": _basename,
    "bc": _bc,
    "cut": _cut,
    "dirname": _dirname,
    "expr": _expr,
    "grep": _grep,
    "head": _head,
    "printf": _printf,
    "seq": _seq,
    "tail": lambda words, text: _head(words, text, is_tail=True),
    "tr": _tr,
    "wc": _wc,
    "which": _which,
}
NAMES = frozenset(_UTILITIES)


def output_of(name: str, words: list[str], text: str | None) -> str | None:
    """Return what the utility prints for these arguments and this input, or None if unknown."""
    try:
        return _UTILITIES[name](words, text)
    except (ValueError, IndexError, OverflowError):
        return None  # The arguments are not of a form that is modelled.
