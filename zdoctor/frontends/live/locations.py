"""Finds likely source locations for live objects, which do not record where they were created."""

from __future__ import annotations

import ast
import inspect
import os
import sys
import sysconfig
from collections import defaultdict
from typing import Any

from zdoctor.model.values import Location
from zdoctor.parsers.files import Files, display_path
from zdoctor.parsers.tree import NotAnalyzed, Unparsable

_ZDOCTOR_DIR = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STDLIB_DIR = sysconfig.get_path("stdlib") + os.sep


def is_user_file(file: str) -> bool:
    """Return whether `file` is the user's code: not installed, standard library or zdoctor."""
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return not (is_installed or file.startswith((_ZDOCTOR_DIR, _STDLIB_DIR, "<frozen")))


def caller() -> Location:
    """Return the location of the innermost running line of the user's code."""
    frame = inspect.currentframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return Location(display_path(sys.argv[0] or "."))
    return Location(display_path(frame.f_code.co_filename), frame.f_lineno)


def defined_at(value: Any) -> Location | None:
    """Return where the user's code defines a function or a generator, or None for other values."""
    code = getattr(value, "__code__", None) or getattr(value, "gi_code", None)
    if inspect.iscode(code) and is_user_file(code.co_filename):
        return Location(display_path(code.co_filename), code.co_firstlineno)
    return None


def syntax_of(path: str, files: Files) -> ast.Module:
    """Return the file's AST, or an empty one if its source is unavailable, as in a notebook."""
    try:
        return files.python(path)
    except (NotAnalyzed, Unparsable):
        return ast.Module([], [])


class Locator:
    """Guesses where a setting is written, by searching the file of `anchor` for its name.

    `anchor` is the line that called `zdoctor.check` or created the Preflight callback.
    """

    def __init__(self, anchor: Location, files: Files) -> None:
        self.anchor = anchor
        module = syntax_of(anchor.path, files)
        around = [
            node
            for node in ast.walk(module)
            if isinstance(node, ast.FunctionDef)
            and node.lineno <= anchor.line <= (node.end_lineno or 0)
        ]
        self._names = [self._keys_in(each) for each in (*around[-1:], module)]

    def of(self, name: object) -> Location:
        """Return the location of the keyword or dictionary key `name`, or the anchor if not unique.

        The function around the anchor is searched first, and then the whole file.
        """
        found = next(filter(None, (names.get(name) for names in self._names)), [])
        return found[0] if len(found) == 1 else self.anchor

    def _keys_in(self, syntax: ast.AST) -> dict[object, list[Location]]:
        found: dict[object, list[Location]] = defaultdict(list)
        for node in ast.walk(syntax):
            keys: list[Any] = [node] if isinstance(node, ast.keyword) else getattr(node, "keys", [])
            for key in keys:
                if isinstance(key, ast.keyword | ast.Constant):
                    name = key.arg if isinstance(key, ast.keyword) else key.value
                    found[name].append(Location(self.anchor.path, key.lineno, key.col_offset + 1))
        return found
