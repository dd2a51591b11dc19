"""Makes a full or closed standard stream a usage error for a report, and harmless for a log."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from zdoctor.model.errors import UsageError

_STDOUT, _STDERR = 1, 2


class _Stream(io.FileIO):
    """A standard stream that discards all output after its first failed write.

    Python would otherwise report the same failure again when it flushes the stream at exit.
    """

    is_log = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _open_null_device(self.fileno(), os.O_WRONLY)
            if self.is_log:
                return len(data)
            if isinstance(error, BrokenPipeError):
                raise
            raise UsageError(f"cannot write to standard output: {error.strerror}.") from None


def guard_standard_streams(both_are_logs: bool = False) -> None:
    """Make a failed write raise UsageError on standard output, and do nothing on standard error.

    A stream that the caller has redirected inside Python is left as it is.
    """
    for name, descriptor in (("stdout", _STDOUT), ("stderr", _STDERR)):
        stream = getattr(sys, name)
        if stream is not getattr(sys, f"__{name}__"):
            continue
        if stream is None:
            # Otherwise the next file that is opened would get the closed stream's descriptor.
            _open_null_device(descriptor, os.O_RDONLY if descriptor == _STDOUT else os.O_WRONLY)
        else:
            stream.flush()
        raw = _Stream(descriptor, "w", closefd=False)
        raw.is_log = both_are_logs or descriptor == _STDERR
        guarded = io.TextIOWrapper(
            io.BufferedWriter(raw),
            stream.encoding if stream else "utf-8",
            stream.errors if stream else "backslashreplace",
            line_buffering=bool(stream and (stream.line_buffering or stream.write_through)),
        )
        setattr(sys, name, guarded)


def _open_null_device(descriptor: int, mode: int) -> None:
    opened = os.open(os.devnull, mode)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)
    os.set_inheritable(descriptor, True)
