"""Finds the definitions through which a script may start a job, from the words in their text.

This is many times faster than parsing. It errs on the side of too many words.
"""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

from zdoctor.frontends.prefilter import Prefilter
from zdoctor.frontends.registry import FRONTENDS

_JOB_WORDS = [word for each in FRONTENDS for word in each.job_text or each.job_calls]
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


def _split(text: str) -> Definitions:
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


class DefinitionsIndex:
    """Follows the words in a script to the definitions that they may name, in its local modules."""

    def __init__(self, prefilter: Prefilter) -> None:
        self._prefilter = prefilter
        self._definitions = cache(lambda path: _split(prefilter.text(path)))
        self._words = cache(lambda text: set(_WORD.findall(text)))

    def names_that_lead_to_a_job(self, script: str) -> set[str] | None:
        """Return the top-level names through which the script may start a job, or else None.

        A definition leads to a job if it has a job-starting name, or the name of one that does.
        """
        pending: list[tuple[str, str, str]] = []
        defined: dict[str, list[tuple[str, str, str]]] = {}
        for path in self._prefilter.modules_of(script):
            code = self._definitions(path)
            pending.append(("", path, code.on_import + code.as_script * (path == script)))
            for name, text in code.by_name.items():
                defined.setdefault(name, []).append((name, path, text))
        seen = set(self._definitions(script).by_name)
        pending += [each for name in seen for each in defined[name]]
        leading: list[str] = []
        users: dict[str, set[str]] = {}
        for name, path, text in pending:
            if self._prefilter.has_job_names(path) and any(word in text for word in _JOB_WORDS):
                leading.append(name)
            for word in self._words(text) & defined.keys():
                users.setdefault(word, set()).add(name)
                pending += defined[word] if word not in seen else ()
                seen.add(word)
        for name in leading:
            leading += users.pop(name, ())
        return set(leading) if leading or self._prefilter.has_job_names(script) else None
