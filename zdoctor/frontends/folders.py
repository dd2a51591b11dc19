"""List the files of a project, without its hidden folders, environments and logs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from zdoctor.frontends.file_types import SUFFIXES
from zdoctor.parsers.files import display_path

_SKIPPED_FOLDERS = {"__pycache__", "lightning_logs", "node_modules", "site-packages", "wandb"}


def walk(top: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    """Yield the files under `top` that may belong to a setup, in alphabetical order."""
    for folder, children, names in os.walk(top, onerror=on_error):
        if folder != top and ("pyvenv.cfg" in names or "conda-meta" in children):
            children.clear()
            continue
        children[:] = sorted(c for c in children if c[0] != "." and c not in _SKIPPED_FOLDERS)
        shown = display_path(folder)
        # A unit test may build a broken setup on purpose.
        has_tests = "tests" in os.path.relpath(folder, top).split(os.sep)
        for name in sorted(names):
            is_test = has_tests and name.startswith("test_")
            if os.path.splitext(name)[1].lower() in SUFFIXES and not is_test:
                yield name if shown == os.curdir else os.path.join(shown, name)
