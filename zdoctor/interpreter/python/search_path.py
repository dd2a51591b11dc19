"""Finds a program's own modules on disk."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from weakref import WeakKeyDictionary

from zdoctor.parsers.files import Files, display_path, folders_above

# These packages are never treated as the user's code, even if the project contains a checkout.
_NEVER_LOCAL = sys.stdlib_module_names | {
    "accelerate",
    "deepspeed",
    "hydra",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "torch",
    "transformers",
    "trl",
}
_NAME = re.compile(r"[\w.]+")
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^()]*\)|[^\n;#]*)", re.M
)
# An import's leading dots, the module after `from`, and the names after `import`.
Statement = tuple[str, str, list[str]]


def import_statements(text: str) -> list[Statement]:
    """Return a file's imports. This uses no parser, so it may return too many."""
    return [(dots, source, _NAME.findall(names)) for dots, source, names in _IMPORT.findall(text)]


class SearchPath:
    """Resolves module names to paths.

    A package resolves to its `__init__.py`, even if it is a namespace package without that file.
    """

    def __init__(
        self, folder: str, in_root: Callable[[str, str], tuple[str | None, str | None]]
    ) -> None:
        above = folders_above(os.path.join(folder, "main"))
        roots = dict.fromkeys([above[0], os.getcwd(), *above])
        user_roots = [root for root in roots if os.path.basename(root) != "site-packages"]
        self._roots = (*user_roots, *(os.path.join(root, "src") for root in user_roots))
        self._in_root, self._search = in_root, cache(self._search_roots)

    @staticmethod
    def of(folder: str, files: Files) -> SearchPath:
        """Return the search path of a main script in `folder`. One check looks at the disk once."""
        if files not in _BY_FILES:
            _BY_FILES[files] = cache(partial(SearchPath, in_root=cache(_look_in)))
        return _BY_FILES[files](folder)

    def find(self, name: str, importer: str, level: int = 0) -> str | None:
        """Return the path for `import name`, or with `level`, for `from .name import ...`."""
        if level:
            return self._search(name, (_package_folder(importer, level),))
        return None if name.partition(".")[0] in _NEVER_LOCAL else self._search(name, self._roots)

    def submodule(self, package: str, name: str) -> str | None:
        is_package = os.path.basename(package) == "__init__.py"
        return self.find(name, package, level=1) if is_package else None

    def imported_by(self, path: str, statements: list[Statement]) -> Iterator[str]:
        """Yield the local modules that a file with these `import_statements` may import."""
        for dots, source, names in statements:
            if not (dots or source):
                found = [self.find(part, path) for n in names for part in (n, n.split(".")[0])]
            elif module := self.find(source, path, len(dots)):
                found = [module, *(self.submodule(module, name) for name in names)]
            else:
                continue
            yield from filter(None, found)

    def _search_roots(self, name: str, roots: tuple[str, ...]) -> str | None:
        found = [self._in_root(name, root) for root in roots]
        return next((each[kind] for kind in (0, 1) for each in found if each[kind]), None)


_BY_FILES: WeakKeyDictionary[Files, Callable[[str], SearchPath]] = WeakKeyDictionary()


def _package_folder(importer: str, level: int) -> str:
    return os.sep.join([os.path.dirname(importer) or os.curdir, *[os.pardir] * (level - 1)])


def _look_in(name: str, root: str) -> tuple[str | None, str | None]:
    """Return the path of the module `name` in `root`, and that of a namespace package so named."""
    stem = os.path.join(root, name.strip(".").replace(".", os.sep))
    package, is_folder = os.path.join(stem, "__init__.py"), os.path.isdir(stem)
    for path in (*[package] * is_folder, stem + ".py"):
        if os.path.isfile(path):
            return display_path(path), None
    return None, display_path(package) if is_folder and _contains_python(stem) else None


def _contains_python(folder: str, levels: int = 2) -> bool:
    try:
        with os.scandir(folder) as listing:
            children = [child for child, _ in zip(listing, range(200), strict=False)]
    except (OSError, ValueError):
        return False
    if any(child.name.endswith(".py") for child in children):
        return True
    return levels > 1 and any(c.is_dir() and _contains_python(c.path, levels - 1) for c in children)
