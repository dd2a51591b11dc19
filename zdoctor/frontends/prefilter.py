"""A fast text search that rules out scripts which cannot start a job, before interpreting them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache

from zdoctor.frontends.registry import FRONTENDS
from zdoctor.interpreter.python.search_path import SearchPath, import_statements
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import NotAnalyzed

_RUNS_CODE = re.compile(r"__main__|^(?:[\w.]+ *= *)?[\w.]+\(|^(?:for|with) ", re.MULTILINE)


class Prefilter:
    """Searches scripts and their local imports for the job-starting names in `FRONTENDS`."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._statements = cache(lambda path: import_statements(self.text(path)))
        self._imports = cache(self._read_imports)
        self.has_job_names = cache(self._search_job_names)

    def may_start_a_job(self, script: str) -> bool:
        """Return whether the script, or a local module that it imports, mentions such a name.

        Imports are searched only if the script runs code at its top level.
        """
        if self.has_job_names(script):
            return True
        if not _RUNS_CODE.search(self.text(script)):
            return False
        return any(map(self.has_job_names, self.modules_of(script)))

    def modules_of(self, script: str) -> Iterator[str]:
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
        has = self.text(path).__contains__
        return any(
            (any(map(has, each.import_names)) or (each.matches_star_import and has("import *")))
            and any(map(has, each.job_text or each.job_calls))
            for each in FRONTENDS
        )

    def text(self, path: str) -> str:
        try:
            return self._files.display_text(path)
        except NotAnalyzed:
            return ""
