"""Silences findings by `zdoctor: ignore` comments and `[tool.zdoctor]` in pyproject.toml."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from zdoctor.model.errors import UsageError
from zdoctor.model.findings import Finding
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files, existing, folders_above
from zdoctor.parsers.tree import NotAnalyzed
from zdoctor.rules.runner import rule_names

_IGNORE_COMMENT = re.compile(r"(?:#|//|/\*) *zdoctor: *ignore\b(?: *\[([^]]*)\])?")
_KEYS = ("ignore", "per-file-ignores")
# Maps a glob pattern of paths to the names of the rules that are ignored there.
Ignores = dict[str, set[str]]


class Suppressor:
    """Decides whether the user has silenced a finding."""

    def __init__(self, files: Files, rules: Mapping[str, object], paths: Iterable[str]) -> None:
        """Raise UsageError if the `[tool.zdoctor]` table for any of `paths` is invalid."""
        self._files, self._rules = files, rules
        self._ignores_in = cache(self._read_ignores)
        self._pyproject_for: Callable[[str], str | None] = cache(self._find_pyproject)
        for pyproject in filter(None, map(self._pyproject_for, map(os.path.dirname, paths))):
            self._ignores_in(pyproject)

    def silences(self, finding: Finding) -> bool:
        """Return whether pyproject.toml or a comment silences the finding.

        A comment counts at a related location too, because strict JSON cannot hold comments.
        """
        locations = (finding.at, *(related.at for related in finding.related))
        return self.ignores(finding.rule, finding.at.path) or any(
            self._has_comment(finding.rule, at) for at in locations
        )

    def ignores(self, rule: str, path: str) -> bool:
        """Return whether `[tool.zdoctor]` turns the rule off for the file at `path`."""
        if (pyproject := self._pyproject_for(os.path.dirname(path))) is None:
            return False
        relative = os.path.relpath(path, os.path.dirname(os.path.abspath(pyproject)))
        return any(
            rule in names and fnmatch.fnmatch(relative, pattern)
            for pattern, names in self._ignores_in(pyproject).items()
        )

    def _has_comment(self, rule: str, at: Location) -> bool:
        """Return whether an ignore comment for the rule applies to a line.

        The comment may be on that line or alone on the line above. For a command that continues
        over several lines, "above" means above its first line.
        """
        lines = self._files.lines(at.path)
        first = min(at.line, len(lines)) - 1
        while first > 0 and lines[first - 1].endswith("\\"):
            first -= 1
        above = _IGNORE_COMMENT.match(lines[first - 1].lstrip()) if first > 0 else None
        inline = _IGNORE_COMMENT.search("".join(lines[at.line - 1 : at.line]))
        return any(
            found[1] is None or rule in re.split(r"[,\s]+", found[1])
            for found in (inline, above)
            if found
        )

    def _find_pyproject(self, folder: str) -> str | None:
        """Return the nearest pyproject.toml at or above `folder` that configures zdoctor."""
        for pyproject in existing("pyproject.toml", folders_above(os.path.join(folder, "file"))):
            if any(
                line.lstrip().startswith("[tool.zdoctor") for line in self._files.lines(pyproject)
            ):
                return pyproject
        return None

    def _read_ignores(self, path: str) -> Ignores:
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib

        try:
            table = tomllib.loads(self._files.display_text(path)).get("tool", {}).get("zdoctor", {})
        except (ValueError, NotAnalyzed, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None
        for key in table.keys() - set(_KEYS):
            hint = (
                f"did you mean {guess}?"
                if (guess := nearest(key, _KEYS))
                else f"it takes {' and '.join(_KEYS)}."
            )
            raise UsageError(f"{path}: [tool.zdoctor] has no key {key!r}; {hint}")
        by_file = table.get("per-file-ignores", {})
        if not isinstance(by_file, dict):
            raise UsageError(
                f"{path}: per-file-ignores must be a table from paths to lists of rules."
            )
        ignores = {pattern: self._rule_names(listed, path) for pattern, listed in by_file.items()}
        ignores["*"] = ignores.get("*", set()) | self._rule_names(table.get("ignore", []), path)
        return ignores

    def _rule_names(self, listed: Any, path: str) -> set[str]:
        if not (isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            raise UsageError(f"{path}: [tool.zdoctor] takes lists of rule names, not {listed!r}.")
        try:
            return rule_names(listed, self._rules)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
