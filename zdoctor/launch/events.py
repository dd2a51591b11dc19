"""Events: the JSON lines that the ranks and the fork server send to the supervisor on a pipe."""

from __future__ import annotations

import json
import os
import selectors
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Event = dict[str, Any]

FD_VARIABLE = "ZDOCTOR_EVENTS_FD"
# All ranks share the pipe, and Linux makes writes of up to 4096 bytes atomic.
_ATOMIC_WRITE_BYTES = 4096


def emit(kind: str, **data: Any) -> None:
    """Send an event to the supervisor, shortening its `message` to fit one atomic write."""
    event = {"kind": kind, "rank": int(os.environ.get("RANK", 0)), **data}
    while len(line := json.dumps(event).encode() + b"\n") > _ATOMIC_WRITE_BYTES:
        event["message"] = event["message"][: len(event["message"]) // 2] + "..."
    os.write(int(os.environ[FD_VARIABLE]), line)


def rank_log_path(folder: Path, run: str, rank: int) -> Path:
    """Return the path of a rank's log file for the run called `run`."""
    return folder / f"{run}.rank{rank}.log"


class JsonLinesDecoder:
    """Decodes events from a byte stream that arrives in arbitrary chunks."""

    def __init__(self) -> None:
        self._rest = b""

    def add(self, chunk: bytes) -> list[Event]:
        """Append `chunk`, and return the events that it completes."""
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [json.loads(line) for line in lines]


def wait_readable(sources: Iterable[Any], wait_s: float) -> list[Any]:
    """Wait up to `wait_s` seconds, and return the sources that are ready to read.

    It may return an empty list early. Unlike `select`, it supports more than 1024 descriptors.
    """
    with selectors.PollSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(min(wait_s, 60))]
