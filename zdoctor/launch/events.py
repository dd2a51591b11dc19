"""The pipe on which ranks and the nursery report to the supervisor, one JSON line an event."""

from __future__ import annotations

import json
import os
import selectors
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Event = dict[str, Any]

FD_VARIABLE = "ZDOCTOR_EVENTS_FD"
# All ranks share the pipe, and Linux keeps a write whole up to 4096 bytes.
_ATOMIC_WRITE_BYTES = 4096


def emit(kind: str, **data: Any) -> None:
    event = {"kind": kind, "rank": int(os.environ.get("RANK", 0)), **data}
    while len(line := json.dumps(event).encode() + b"\n") > _ATOMIC_WRITE_BYTES:
        event["message"] = event["message"][: len(event["message"]) // 2] + "..."
    os.write(int(os.environ[FD_VARIABLE]), line)


def log_of(folder: Path, run: str, rank: int) -> Path:
    return folder / f"{run}.rank{rank}.log"


class JsonLinesDecoder:
    """Makes events of bytes that come in pieces."""

    def __init__(self) -> None:
        self._rest = b""

    def add(self, chunk: bytes) -> list[Event]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        return [json.loads(line) for line in lines]


def wait_readable(sources: Iterable[Any], wait_s: float) -> list[Any]:
    """May return early with none. Unlike `select`, it takes more than 1024 descriptors."""
    with selectors.PollSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(min(wait_s, 60))]
