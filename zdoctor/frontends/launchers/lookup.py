"""Find the file of the script, module or console script that a command starts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from zdoctor.frontends.folders import walk
from zdoctor.parsers.files import Files, existing, folders_above

_DECLARES_COMMANDS = ("pyproject.toml", "setup.py", "setup.cfg")
# `name = "package.module:function"`, as all three files write a console script.
_COMMAND = re.compile(r"([\w-]+)[\"']? *= *[\"']?([A-Za-z_][\w.]*):[A-Za-z_]")
_MAX_FILES = 50_000


class Found(NamedTuple):
    path: str
    # The folder that the job must start in, if the file was not where the command says.
    guessed_dir: str | None = None


class Lookup:
    """Resolves the programs of one check. It lists a project's files only if one is missing."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.commands = cache(self._read_commands)
        self._scripts = cache(self._list_scripts)

    def find(
        self, name: str, is_module: bool, referrer: str, working_dir: str, search_path: list[str]
    ) -> Found | None:
        """Look for a script's path or a module's name. `search_path` is from PYTHONPATH."""
        folders, stem = [working_dir, *folders_above(referrer)], name.replace(".", os.sep)
        files = [f"{stem}.py", os.path.join(stem, "__main__.py")] if is_module else [name]
        if is_module:
            listed = [os.path.join(working_dir, each) for each in search_path]
            folders += [*listed, *(os.path.join(folder, "src") for folder in folders)]
        for file in files:
            for path in existing(file, folders):
                return Found(path)
        if is_module and "." not in name:
            return None
        guesses = (each for file in files for each in self._elsewhere(file, _project(referrer)))
        return next(guesses, None)

    def _elsewhere(self, file: str, root: str) -> Iterator[Found]:
        """Yield the project's only script whose path ends as `file` does.

        An absolute path is often the project's place on a cluster or in a container, so its first
        folders may differ.
        """
        parts = [part for part in os.path.normpath(file).split(os.sep) if part not in ("", "..")]
        named = self._scripts(root).get("".join(parts[-1:]), [])
        for first in range(len(parts) if os.path.isabs(file) else 1):
            ending = os.sep + os.sep.join(parts[first:])
            if found := [path for path in named if os.path.abspath(path).endswith(ending)]:
                if len(found) == 1:
                    yield Found(found[0], os.path.abspath(found[0]).removesuffix(ending))
                return

    def has_python(self, referrer: str) -> bool:
        """Return whether the project of a shell script has any Python code on this machine."""
        return bool(self._scripts(_project(referrer)))

    def _list_scripts(self, root: str) -> dict[str, list[str]]:
        scripts: dict[str, list[str]] = {}
        for path, _ in zip(walk(root, lambda _: None), range(_MAX_FILES), strict=False):
            if path.endswith(".py"):
                scripts.setdefault(os.path.basename(path), []).append(path)
        return scripts

    def _read_commands(self, folder: str) -> dict[str, str]:
        """Return the module of each console script that is declared in or above `folder`."""
        folders = reversed(folders_above(os.path.join(folder, "script")))
        paths = (
            p for each in folders for name in _DECLARES_COMMANDS for p in existing(name, [each])
        )
        return dict(
            pair for path in paths for pair in _COMMAND.findall("\n".join(self._files.lines(path)))
        )


def _project(script: str) -> str:
    """Return a script's repository, or else the working directory, or else its own folder."""
    own, *_, top = [*folders_above(script)[:1], *folders_above(script)]
    return top if top == os.getcwd() or os.path.exists(os.path.join(top, ".git")) else own
