"""The pipe on which ranks and the nursery report to the supervisor, one JSON line an event."""

from __future__ import annotations

import json
import os
from typing import Any

Event = dict[str, Any]

FD_VARIABLE = "ZDOCTOR_EVENTS_FD"
# All ranks share the pipe, and Linux keeps a write whole up to 4096 bytes.
_WHOLE_BYTES = 4096


def emit(kind: str, **data: Any) -> None:
    event = {"kind": kind, "rank": int(os.environ.get("RANK", 0)), **data}
    while len(line := json.dumps(event).encode() + b"\n") > _WHOLE_BYTES:
        event["message"] = event["message"][: len(event["message"]) // 2] + "..."
    os.write(int(os.environ[FD_VARIABLE]), line)
