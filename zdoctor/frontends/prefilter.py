"""A fast text search that rules out scripts which cannot start a job, before interpreting them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache

from zdoctor.frontends.definitions_index import split_definitions, words_in
from zdoctor.frontends.registry import FRONTENDS
from zdoctor.interpreter.python.search_path import SearchPath, import_statements
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import NotAnalyzed

_JOB_WORDS = [word for each in FRONTENDS for word in each.job_text or each.job_calls]
_RUNS_CODE = re.compile(r"__main__|^(?:[\w.]+ *= *)?[\w.]+\(|^(?:for|with) ", re.MULTILINE)


class Prefilter:
    """Searches scripts and their local imports for the job-starting names in `FRONTENDS`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._definitions = cache(lambda path: split_definitions(self._text(path)))
        self._statements = cache(lambda path: import_statements(self._text(path)))
        self._words = cache(words_in)
        self._imports = cache(self._read_imports)
        self._has_job_names = cache(self._search_job_names)

    def may_start_a_job(self, script: str) -> bool:
        """Return whether the script, or a local module that it imports, mentions such a name.

        Imports are searched only if the script runs code at its top level.
        """
        if self._has_job_names(script):
            return True
        if not _RUNS_CODE.search(self._text(script)):
            return False
        return any(map(self._has_job_names, self._modules_of(script)))

    def names_that_lead_to_a_job(self, script: str) -> set[str] | None:
        """Return the top-level names through which the script may start a job, or else None.

        A definition leads to a job if it has a job-starting name, or the name of one that does.
        """
        pending: list[tuple[str, str, str]] = []
        defined: dict[str, list[tuple[str, str, str]]] = {}
        for path in self._modules_of(script):
            code = self._definitions(path)
            pending.append(("", path, code.on_import + code.as_script * (path == script)))
            for name, text in code.by_name.items():
                defined.setdefault(name, []).append((name, path, text))
        seen = set(self._definitions(script).by_name)
        pending += [each for name in seen for each in defined[name]]
        leading: list[str] = []
        users: dict[str, set[str]] = {}
        for name, path, text in pending:
            if self._has_job_names(path) and any(word in text for word in _JOB_WORDS):
                leading.append(name)
            for word in self._words(text) & defined.keys():
                users.setdefault(word, set()).add(name)
                pending += defined[word] if word not in seen else ()
                seen.add(word)
        for name in leading:
            leading += users.pop(name, ())
        return set(leading) if leading or self._has_job_names(script) else None

    def _modules_of(self, script: str) -> Iterator[str]:
        """Yield the script and the local modules that it may import."""
        pending, seen = [script], {script}
        for path in pending:
            yield path
            pending += (new := self._imports(path, os.path.dirname(script)) - seen)
            seen |= new

    def _read_imports(self, path: str, main_folder: str) -> set[str]:
        return set(
            SearchPath.of(main_folder, self._files).imported_by(path, self._statements(path))
        )

    def _search_job_names(self, path: str) -> bool:
        has = self._text(path).__contains__
        return any(
            (any(map(has, each.import_names)) or (each.matches_star_import and has("import *")))
            and any(map(has, each.job_text or each.job_calls))
            for each in FRONTENDS
        )

    def _text(self, path: str) -> str:
        try:
            return self._files.display_text(path)
        except NotAnalyzed:
            return ""
