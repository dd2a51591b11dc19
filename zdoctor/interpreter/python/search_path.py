"""Finds a program's own modules on disk."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from functools import cache

from zdoctor.parsers.files import display_path, existing, folders_above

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
_IMPORT = re.compile(
    r"(?:^|[:;])[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+)?import[ \t]+(\([^()]*\)|[^\n;#]*)", re.M
)


class SearchPath:
    """Resolves module names to paths.

    A package resolves to its `__init__.py`, even if it is a namespace package without that file.
    """

    def __init__(self, folder: str) -> None:
        """`folder` is the directory of the program's main script."""
        above = folders_above(os.path.join(folder, "main"))
        roots = dict.fromkeys([above[0], os.getcwd(), *above])
        user_roots = [root for root in roots if os.path.basename(root) != "site-packages"]
        self._roots = (*user_roots, *(os.path.join(root, "src") for root in user_roots))
        self._search = cache(_search)

    def find(self, name: str, importer: str, level: int = 0) -> str | None:
        """Return the path for `import name`, or with `level`, for `from .name import ...`."""
        if level:
            root = os.path.join(os.path.dirname(os.path.abspath(importer)), *[".."] * (level - 1))
            return self._search(name, (root,))
        return None if name.partition(".")[0] in _NEVER_LOCAL else self._search(name, self._roots)

    def submodule(self, package: str, name: str) -> str | None:
        is_package = os.path.basename(package) == "__init__.py"
        return self.find(name, package, level=1) if is_package else None

    def imported_by(self, path: str, text: str) -> Iterator[str]:
        """Yield the local modules that a file may import.

        This uses a regular expression instead of a parser, so it may yield too many.
        """
        for dots, source, listed in _IMPORT.findall(text):
            names = re.findall(r"[\w.]+", listed)
            if not (dots or source):
                found = [self.find(part, path) for n in names for part in (n, n.split(".")[0])]
            elif module := self.find(source, path, len(dots)):
                found = [module, *(self.submodule(module, name) for name in names)]
            else:
                continue
            yield from filter(None, found)


def _search(name: str, roots: tuple[str, ...]) -> str | None:
    stem = name.strip(".").replace(".", os.sep)
    for root in roots:
        for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
            for path in existing(file, [root]):
                return path
    folders = (os.path.join(root, stem) for root in roots)
    return next(
        (display_path(os.path.join(f, "__init__.py")) for f in folders if _contains_python(f)), None
    )


def _contains_python(folder: str, levels: int = 2) -> bool:
    try:
        with os.scandir(folder) as listing:
            children = [child for child, _ in zip(listing, range(200), strict=False)]
    except (OSError, ValueError):
        return False
    if any(child.name.endswith(".py") for child in children):
        return True
    return levels > 1 and any(c.is_dir() and _contains_python(c.path, levels - 1) for c in children)
