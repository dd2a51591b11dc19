"""Splits a Python file's text into its top-level definitions and the words in each.

This is many times faster than parsing. It errs on the side of too many words.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_WORD = re.compile(r"[A-Za-z_]\w*")
_STATEMENT_START = re.compile(r"^(?=[A-Za-z_@])", re.MULTILINE)
_DEFINES = re.compile(r"(?:def|class) +(\w+)|(\w+) *(?::[^=\n]*)?=")
_IMPORT = re.compile(
    r"^[ \t]*(?:from [\w. ]+ )?import[ \t]+(?:\([^()]*\)|(?:[^\n\\;]|\\\n)*)", re.MULTILINE
)
_ALIAS = re.compile(r"([\w.]+)\s+as\s+(\w+)")
_DOCSTRING = re.compile(r':\s*\n\s*r?""".*?"""|\A\s*r?""".*?"""|^\s*#[^\n]*', re.DOTALL | re.M)
_PLAIN_DECORATOR = re.compile(r"@(dataclass|torch\.|functools\.|lru_cache|cache|contextmanager)")


class Definitions(NamedTuple):
    """The code of one file, without its imports."""

    # The text that defines each top-level name: a function, a class, a variable or an alias.
    by_name: dict[str, str]
    # The text that may run when the file is imported, and that which runs only as a script.
    on_import: str
    as_script: str


def split_definitions(text: str) -> Definitions:
    by_name: dict[str, str] = {}
    for statement in _IMPORT.findall(text):
        for source, alias in _ALIAS.findall(statement):
            by_name[alias] = f"{by_name.get(alias, '')} {source}"
    on_import, as_script, decorators = [], [], ""
    for statement in _STATEMENT_START.split(_IMPORT.sub("", _DOCSTRING.sub(":", text))):
        if statement.startswith("@"):
            decorators += "" if _PLAIN_DECORATOR.match(statement) else statement
            continue
        if found := _DEFINES.match(statement):
            name = found[1] or found[2]
            by_name[name] = by_name.get(name, "") + statement
        if "__main__" in statement.partition("\n")[0]:
            as_script.append(statement)
        # A decorator may register the definition, so that it is used without its name.
        elif not found or decorators:
            on_import.append(decorators + statement)
        decorators = ""
    return Definitions(by_name, "\n".join(on_import), "\n".join(as_script))


def words_in(text: str) -> set[str]:
    return set(_WORD.findall(text))
