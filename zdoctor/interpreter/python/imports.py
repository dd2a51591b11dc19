"""Loads the user's own modules. Every other import becomes an `External` name."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable

from zdoctor.interpreter.python.objects import External, Scope
from zdoctor.interpreter.python.search_path import SearchPath
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import Entry, Node, NotAnalyzed, Scalar, UnknownNode, Unparsable


class Importer:
    """Finds the program's own modules, and interprets each of them once."""

    def __init__(self, files: Files, entry: str, run: Callable[[Scope, ast.Module], None]) -> None:
        self._files, self._run = files, run
        self._search_path = SearchPath(os.path.dirname(entry))
        self.modules: dict[str, Scope] = {}
        self.unparsable: list[Unparsable] = []
        self.on_external: Callable[[str, Location], None] = lambda name, at: None

    def load(self, path: str, name: str) -> Scope:
        """Interpret the file as the module `name`, unless it is loaded, and return its scope."""
        if path not in self.modules:
            syntax = self._files.python(path)
            scope = self.modules[path] = Scope(path)
            scope.slots["__name__"] = Entry(None, Scalar(name))
            scope.slots["__file__"] = Entry(None, Scalar(os.path.abspath(path)))
            self._run(scope, syntax)
        return self.modules[path]

    def execute(self, path: str, module: Scope) -> None:
        """Interpret the file with the variables of `module`, as `exec` does."""
        syntax = self._files.python(path)
        scope = self.modules[path] = Scope(path)
        scope.slots, scope.star_imports = module.slots, module.star_imports
        self._run(scope, syntax)

    def module(self, name: str, at: Location, level: int = 0) -> Node:
        """Return the module for `import name`, or with `level`, for `from .name import ...`."""
        if path := self._search_path.find(name, at.path, level):
            return self._local(path, name, at)
        if level:
            return UnknownNode(at)
        self.on_external(name, at)
        return External(name, at)

    def submodule(self, package: Scope, name: str) -> Node | None:
        path = self._search_path.submodule(package.path, name)
        return self._local(path, name, Location(package.path)) if path else None

    def _local(self, path: str, name: str, at: Location) -> Node:
        if not os.path.exists(path):
            return Scope(path)
        try:
            self._files.python(path)
        except Unparsable as error:
            self.unparsable.append(error)
            return UnknownNode(at, f"the contents of {path}, which cannot be parsed")
        except NotAnalyzed as reason:
            return UnknownNode(at, f"the contents of {path}, which was not read: {reason}")
        return self.load(path, name)
