"""Find out which processes share a folder: each leaves a file there, and counts the others'."""

import contextlib
import os
import time
from pathlib import Path

from zdoctor.launch import storage
from zdoctor.launch.events import emit


def visit(folder: str, action: str, processes: int, wait_s: float) -> None:
    """Do one of "mark", "count" and "remove". `folder` is the one that rank 0 has created.

    The files are beside it, since a node may share its parent with others but not with rank 0.
    """
    parent, prefix = Path(folder).parent, f".{Path(folder).name}."
    own = parent / f"{prefix}{os.environ['RANK']}"
    if action == "remove":
        own.unlink(missing_ok=True)
    elif action == "mark":
        try:
            own.touch()
        except OSError as error:
            emit("unwritable", message=error.strerror)
    else:
        deadline = time.monotonic() + min(storage.cache_seconds(parent), wait_s)
        while (seen := _count(parent, prefix)) < processes and time.monotonic() < deadline:
            time.sleep(0.5)
        emit("storage", seen=seen)


def _count(parent: Path, prefix: str) -> int:
    with contextlib.suppress(OSError):
        return sum(name.startswith(prefix) for name in os.listdir(parent))
    return 0
