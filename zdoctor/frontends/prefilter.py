"""A fast text search that rules out scripts which cannot start a job, before interpreting them."""

from __future__ import annotations

import os
import re
from functools import cache

from zdoctor.frontends.registry import FRONTENDS
from zdoctor.interpreter.python.search_path import SearchPath
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import NotAnalyzed

_RUNS_CODE = re.compile(r"__main__|^(?:[\w.]+ *= *)?[\w.]+\(|^(?:for|with) ", re.MULTILINE)


class Prefilter:
    """Searches scripts and their local imports for the job-starting names in `FRONTENDS`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._search_path = cache(SearchPath)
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
        pending, seen = [script], {script}
        while pending:
            for path in self._imports(pending.pop(), os.path.dirname(script)) - seen:
                if self._has_job_names(path):
                    return True
                seen.add(path)
                pending.append(path)
        return False

    def _read_imports(self, path: str, main_folder: str) -> set[str]:
        return set(self._search_path(main_folder).imported_by(path, self._text(path)))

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
