"""Keeps interpreted modules for the other scripts of one check, which mostly import the same ones.

A module is kept only if its top level did nothing that depends on the job, such as reading the
command line or constructing a framework's object. What a script writes to a kept module is undone
before the next script starts, and what the module wrote elsewhere is written again on each reuse.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from zdoctor.interpreter.python.heap import Writes, put
from zdoctor.interpreter.python.objects import Scope
from zdoctor.interpreter.python.usage import Usage
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import Slots


class Import(NamedTuple):
    """One import, and the local file that it resolved to, if any."""

    name: str
    at: Location
    level: int
    path: str | None


class Module(NamedTuple):
    """A kept module, with all that importing it depended on and did."""

    scope: Scope
    usage: Usage
    imports: list[Import]
    # The local modules that those imports gave, by path.
    imported: dict[str, Scope]
    # For each file through which it read `os.environ`, the variables that the file names.
    variables: dict[str, dict[Hashable, object]]
    # What it wrote to other modules, such as a registry, and to `environment`.
    writes: Writes
    environment: Slots


class SharedModules:
    """The kept modules of one check, by path."""

    def __init__(self) -> None:
        self._modules: dict[str, Module] = {}
        # The clock times at which kept modules began and ended, in order and without overlap.
        self._spans: list[int] = []
        self._overwritten: Writes = {}

    @staticmethod
    def of(files: Files) -> SharedModules:
        """Return the modules kept for `files`, as they were before any script changed them."""
        shared = _BY_FILES.setdefault(files, SharedModules())
        for (_, key), (slots, entry) in shared._overwritten.items():
            put(slots, key, entry)
        shared._overwritten.clear()
        return shared

    def keep(self, path: str, module: Module, started: int, ended: int) -> None:
        self._modules[path] = module
        self._spans[bisect(self._spans, started) :] = started, ended

    def note_write(self, slots: Slots, key: Hashable) -> bool:
        """Return whether `slots` are a kept module's, and if so, remember the key's value."""
        if is_kept := bisect(self._spans, slots.created_at) % 2 == 1:
            self._overwritten.setdefault((id(slots), key), (slots, slots.get(key)))
        return is_kept

    def find(
        self, path: str, loaded: dict[str, Scope], is_valid: Callable[[Module], bool]
    ) -> dict[str, Module]:
        """Return the module at `path` with all that it imports and `loaded` lacks, or nothing."""
        found: dict[str, Module] = {}
        pending = [(path, self._modules[path].scope)] if path in self._modules else []
        for each, scope in pending:
            module = loaded.get(each) or self._modules.get(each)
            if (module.scope if isinstance(module, Module) else module) is not scope:
                return {}
            if isinstance(module, Module) and each not in found:
                if not is_valid(module):
                    return {}
                found[each] = module
                pending += module.imported.items()
        return found


_BY_FILES: WeakKeyDictionary[Files, SharedModules] = WeakKeyDictionary()
