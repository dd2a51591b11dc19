"""Loads the user's own modules. Every other import becomes an `External` name."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from zdoctor.interpreter.python.objects import Environment, External, Scope
from zdoctor.interpreter.python.search_path import SearchPath
from zdoctor.interpreter.python.shared_modules import Import, Module, SharedModules
from zdoctor.interpreter.python.usage import Usage
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import (
    Entry,
    Map,
    Node,
    NotAnalyzed,
    Scalar,
    Slots,
    UnknownNode,
    Unparsable,
    clock,
)

if TYPE_CHECKING:
    from zdoctor.interpreter.python.interpreter import Interpreter


class Importer:
    """Finds the program's own modules, and interprets each of them once."""

    def __init__(self, files: Files, entry: str, interpreter: Interpreter) -> None:
        self._files, self._interpreter, self._usage = files, interpreter, interpreter.usage
        self._search_path = SearchPath.of(os.path.dirname(entry), files)
        self._shared = SharedModules.of(files)
        interpreter.heap.before_write = self._before_write
        self.environment = Environment(None)
        self.modules: dict[str, Scope] = {}
        self.unparsable: list[Unparsable] = []
        self.on_external: Callable[[str, Location], None] = lambda name, at: None
        # The innermost module that is being imported, until it turns out to depend on the job.
        self._loading: Module | None = None
        # The number of imports in progress.
        self.depth = 0

    def load(self, path: str, name: str) -> Scope:
        """Interpret the file as the module `name`, unless it is loaded, and return its scope."""
        if path not in self.modules and name != "__main__":
            self._reuse(path)
        if path not in self.modules:
            self._interpret(path, name)
        return self.modules[path]

    def depends_on_job(self) -> None:
        """Note that the code which is running may do something else in another job."""
        self._loading = None

    def read_environment(self, at: Location | None) -> Map:
        """Return `os.environ` for the code at `at`."""
        for path in {self._loading.scope.path, at.path} if self._loading and at else ():
            assert self._loading is not None
            self._loading.variables.setdefault(path, self._variables_in(path))
        return self.environment

    def execute(self, path: str, module: Scope) -> None:
        """Interpret the file with the variables of `module`, as `exec` does."""
        syntax = self._files.python(path)
        scope = self.modules[path] = Scope(path)
        scope.slots, scope.star_imports = module.slots, module.star_imports
        self.depends_on_job()
        self._interpreter.run_module(scope, syntax)

    def module(self, name: str, at: Location, level: int = 0) -> Node:
        """Return the module for `import name`, or with `level`, for `from .name import ...`."""
        path = self._search_path.find(name, at.path, level)
        if self._loading:
            self._loading.imports.append(Import(name, at, level, path))
        if path:
            return self._local(path, name, at)
        if level:
            return UnknownNode(at)
        self.on_external(name, at)
        return External(name, at)

    def submodule(self, package: Scope, name: str) -> Node | None:
        path = self._search_path.submodule(package.path, name)
        return self._local(path, name, Location(package.path)) if path else None

    def _local(self, path: str, name: str, at: Location) -> Node:
        if path not in self.modules and not os.path.exists(path):
            return Scope(path)
        try:
            self._files.python(path)
        except Unparsable as error:
            self.depends_on_job()
            self.unparsable.append(error)
            return UnknownNode(at, f"the contents of {path}, which cannot be parsed")
        except NotAnalyzed as reason:
            return UnknownNode(at, f"the contents of {path}, which was not read: {reason}")
        scope = self.load(path, name)
        if self._loading:
            self._loading.imported[path] = scope
        return scope

    def _reuse(self, path: str) -> None:
        """Take the module, and those that it imports, from an earlier script of this check."""
        found = self._shared.find(path, self.modules, self._is_valid)
        # Repeat the writes in the order in which the modules first made them.
        for module in sorted(found.values(), key=lambda each: each.scope.slots.created_at):
            for (_, key), (slots, entry) in module.writes.items():
                target = self.environment.slots if slots is module.environment else slots
                self._interpreter.heap.store(target, key, entry)
        for each, module in found.items():
            self.modules[each] = module.scope
            self._usage.add(module.usage)
            for statement in module.imports:
                if not (statement.path or statement.level):
                    self.on_external(statement.name, statement.at)

    def _is_valid(self, module: Module) -> bool:
        """Return whether this script's folder and environment would give the same module."""
        find = self._search_path.find
        return all(find(i.name, i.at.path, i.level) == i.path for i in module.imports) and all(
            self._variables_in(path) == seen for path, seen in module.variables.items()
        )

    def _variables_in(self, path: str) -> dict[Hashable, object]:
        text = self._files.display_text(path)
        named = (item for item in self.environment.entries() if str(item[0]) in text)
        return {name: getattr(entry.node, "value", type(entry.node)) for name, entry in named}

    def _interpret(self, path: str, name: str) -> None:
        syntax, interpreter, started = self._files.python(path), self._interpreter, next(clock)
        scope = self.modules[path] = Scope(path)
        scope.slots["__name__"] = Entry(None, Scalar(name))
        scope.slots["__file__"] = Entry(None, Scalar(os.path.abspath(path)))
        if name == "__main__":
            return interpreter.run_module(scope, syntax)
        module = Module(scope, Usage(interpreter.context), [], {}, {}, {}, self.environment.slots)
        outer = self._loading, interpreter.usage
        self._loading, interpreter.usage = module, module.usage
        self.depth += 1
        try:
            interpreter.run_module(scope, syntax)
            if self._loading:
                for key, (slots, _) in module.writes.items():
                    module.writes[key] = slots, slots.get(key[1])
                self._shared.keep(path, module, started, next(clock))
        finally:
            self._loading, interpreter.usage = outer
            self.depth -= 1
            self._usage.add(module.usage)

    def _before_write(self, slots: Slots, key: Hashable) -> None:
        is_kept = self._shared.note_write(slots, key)
        if self._loading and (is_kept or slots.created_at < self._loading.scope.slots.created_at):
            self._loading.writes[id(slots), key] = slots, None
