"""Pickle user objects for the ranks, including classes and lambdas from a script or a test."""

from __future__ import annotations

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops a code object's file name. marshal keeps it, and is safe here because
        # the ranks run the same Python.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    """Pickle `value` with cloudpickle, keeping the file names that tracebacks need."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
