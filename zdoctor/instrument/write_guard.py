"""Keeps the user's callbacks from writing to the user's folders and loggers during a probe.

This protects against accidents in Python code. It is not a sandbox.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# The audit events that modify files, and the positions of the paths in their arguments.
_WRITE_EVENTS = {
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
_EXTERNAL_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.getaddrinfo"), "use the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system"), "start a program"),
}
_OUTSIDE_PATH = re.compile(r"/\w|/\.|~|\.\./|(s3|gs|gcs|az|abfs|hdfs|file)://")


class BlockedByGuard(PermissionError):
    """The user's code tried to write outside its folder, use the network or start a program."""

    pass


class WriteGuard:
    """Changes directory to `folder`, and blocks the user's writes outside the parent of `folder`.

    Network access and subprocesses are blocked too. The guard is an audit hook, so it lasts until
    the process exits. It only blocks while `is_watched()` says that the user's code is running.
    `users_folder` is the directory that the user's relative paths refer to.
    """

    def __init__(self, folder: Path, users_folder: str, is_watched: Callable[[], bool]) -> None:
        self._folder, self._users_folder, self._is_watched = folder, users_folder, is_watched
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        os.environ.update(WANDB_MODE="disabled", COMET_MODE="OFFLINE", MPLCONFIGDIR=str(folder))
        sys.dont_write_bytecode = True
        tempfile.tempdir = str(folder)
        self._allowed = [folder.parent.resolve(), Path("/dev")]
        sys.addaudithook(self._audit)
        # These two write from compiled code, which raises no audit event.
        self._guard(torch.serialization, "_open_zipfile_writer", 0)
        if writers := sys.modules.get("safetensors.torch"):
            self._guard(writers, "serialize_file", 1)

    def redirect_path(self, value: str | Path) -> str | Path:
        """Redirect a callback argument that may be a path.

        An existing file still resolves to the user's copy. Any other path is mapped into the
        guard's folder.
        """
        text = str(value)
        real = os.path.join(self._users_folder, os.path.expanduser(text))
        if os.path.isfile(real):
            return type(value)(real)
        if _OUTSIDE_PATH.match(text):
            redirected = self._folder.joinpath(
                *(e for e in re.split("[/:~]+", text) if e.strip("."))
            )
            (redirected.parent if redirected.suffix else redirected).mkdir(
                parents=True, exist_ok=True
            )
            return type(value)(str(redirected))
        if text.strip("/") and ".." not in text and os.path.isdir(real):
            (self._folder / text.lstrip("/")).mkdir(parents=True, exist_ok=True)
        return value

    def _guard(self, owner: Any, name: str, position: int) -> None:
        real = getattr(owner, name)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            self._check(args[position])
            return real(*args, **kwargs)

        setattr(owner, name, guarded)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & _WRITE_FLAGS:
            self._check(arguments[0])
        for position in _WRITE_EVENTS.get(event, ()):
            self._check(arguments[position])
        if event in _EXTERNAL_EVENTS and self._is_watched():
            raise BlockedByGuard(f"it would {_EXTERNAL_EVENTS[event]}")

    def _check(self, target: object) -> None:
        if isinstance(target, str | bytes | os.PathLike):
            path = Path(os.fsdecode(target)).resolve()
            if not any(map(path.is_relative_to, self._allowed)) and self._is_watched():
                raise BlockedByGuard(f"it would write to {path}")
