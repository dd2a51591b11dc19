"""Finds the user's own modules. Every other import stays an External name."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable

from zdoctor.model.values import Location
from zdoctor.syntax.files import Files, existing, folders_above, shown
from zdoctor.syntax.python.objects import External, Scope
from zdoctor.syntax.tree import Entry, Node, Opaque, Refused, Scalar, Unparsable

# A checkout of one of these is still the framework, not the user's code.
_NEVER_LOCAL = sys.stdlib_module_names | {
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "torch",
    "transformers",
}


class Importer:
    def __init__(self, files: Files, entry: str, run: Callable[[Scope, ast.Module], None]) -> None:
        self._files, self._run = files, run
        above = folders_above(entry)
        roots = dict.fromkeys([above[0], os.getcwd(), *above])
        self.roots = [*roots, *(os.path.join(root, "src") for root in roots)]
        self.modules: dict[str, Scope] = {}
        self.unparsable: list[Unparsable] = []

    def load(self, path: str, name: str) -> Scope:
        if path not in self.modules:
            syntax = self._files.python(path)
            scope = self.modules[path] = Scope(path)
            scope.slots["__name__"] = Entry(None, Scalar(name))
            scope.slots["__file__"] = Entry(None, Scalar(os.path.abspath(path)))
            self._run(scope, syntax)
        return self.modules[path]

    def module(self, name: str, at: Location, level: int = 0) -> Node:
        """What `import name` gives, or with `level`, what `from .name import` reads from."""
        roots = self.roots
        if level:
            roots = [os.path.join(os.path.dirname(os.path.abspath(at.path)), *[".."] * (level - 1))]
        elif name.partition(".")[0] in _NEVER_LOCAL:
            return External(name, at)
        found = self._search(name.replace(".", os.sep), roots, name, at)
        return found or (Opaque(at) if level else External(name, at))

    def submodule(self, package: Scope, name: str) -> Node | None:
        if os.path.basename(package.path) != "__init__.py":
            return None
        return self._search(name, [os.path.dirname(package.path)], name, Location(package.path))

    def _search(self, stem: str, roots: list[str], name: str, at: Location) -> Node | None:
        for root in roots:
            for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
                for path in existing(file, [root]):
                    return self._load_or_opaque(path, name, at)
        # A folder without __init__.py is a package too, if it holds any Python.
        for folder in (os.path.join(root, stem) for root in roots):
            if _holds_python(folder):
                path = shown(os.path.join(folder, "__init__.py"))
                return Scope(path)
        return None

    def _load_or_opaque(self, path: str, name: str, at: Location) -> Node:
        try:
            self._files.python(path)
        except Unparsable as error:
            self.unparsable.append(error)
            return Opaque(at, f"{path}, which cannot be parsed")
        except Refused as reason:
            return Opaque(at, f"{path}, which was not read: {reason}")
        return self.load(path, name)


def _holds_python(folder: str, levels: int = 2) -> bool:
    try:
        with os.scandir(folder) as listing:
            children = [child for child, _ in zip(listing, range(200), strict=False)]
    except (OSError, ValueError):
        return False
    if any(child.name.endswith(".py") for child in children):
        return True
    return levels > 1 and any(c.is_dir() and _holds_python(c.path, levels - 1) for c in children)
