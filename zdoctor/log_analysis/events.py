"""The errors that a log has shown, kept within a fixed size however long it is."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from zdoctor.log_analysis.prefixes import MOST_RANKS, Origin
from zdoctor.log_analysis.signatures import Signature
from zdoctor.model.values import Location

# What the line before an error, or its own, says of it.
Doubt = Literal["ignored", "retried", "warned"] | None
_MOST_EVENTS = 400
_MOST_ORIGINS = 2 * MOST_RANKS
_NUMBER = re.compile(r"0x[\da-f]+|\d+")
# After this many lines of progress, the job has outlived an error that something caught.
WENT_ON = 3


@dataclass
class Event:
    line: int
    origin: Origin
    text: str
    signature: Signature | None
    # The lines of progress before it.
    progress: int
    # Whether it ended its process, as far as its own lines show.
    is_fatal: bool = False
    # Printed by torch's excepthook, which runs only for an exception that nothing caught.
    is_hooked: bool = False
    # Whether its traceback starts where a process does.
    is_from_top: bool = False
    doubt: Doubt = None
    # A logger's line that says ERROR, and no more.
    is_remark: bool = False
    # A launcher's report of the first process that failed.
    is_root: bool = False
    frames: str = ""
    own_code: Location | None = None
    # The other exceptions of its chain.
    chain: list[tuple[int, str]] = field(default_factory=list)
    count: int = 1
    origins: set[Origin] = field(default_factory=set)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.origins.add(self.origin)
        is_told = self.signature and self.signature.kind != "common"
        self.key = self.name if is_told else _NUMBER.sub("N", self.text[:120])

    @property
    def name(self) -> str:
        return self.signature.name if self.signature else "log/unrecognised-error"

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else "common"


class Events:
    def __init__(self) -> None:
        self.kept: list[Event] = []
        # Those dropped that the job had not plainly outlived.
        self.dropped = 0
        self._latest: dict[object, Event] = {}
        self._origins = 0

    def add(self, event: Event) -> None:
        # Each launcher's root cause counts, since each names another rank.
        root = event.origin if event.is_root else None
        key = event.key, event.is_fatal, event.is_hooked, event.doubt, root
        twin = self._latest.get(key)
        if twin and abs(event.progress - twin.progress) < WENT_ON:
            count, origins = twin.count + 1, twin.origins
            if event.origin not in origins and self._origins < _MOST_ORIGINS:
                origins.add(event.origin)
                self._origins += 1
            # Tracebacks end in another order than they are complete.
            if event.line < twin.line:
                vars(twin).update(vars(event))
            twin.count, twin.origins = count, origins
            return
        self._latest[key] = event
        self.kept.append(event)
        if len(self.kept) > _MOST_EVENTS:
            self._thin(event.progress)

    def _thin(self, progress: int) -> None:
        """Keeps the earliest and the latest of each weight."""
        by_weight: dict[object, list[Event]] = {}
        for each in sorted(self.kept, key=lambda each: each.line):
            is_over = not each.is_fatal and progress - each.progress >= WENT_ON
            weight: object = is_over or (each.kind, each.is_fatal, each.is_remark, bool(each.doubt))
            by_weight.setdefault(weight, []).append(each)
        ends = max(_MOST_EVENTS // (4 * len(by_weight)), 1)
        self.kept = []
        for weight, events in by_weight.items():
            middle = events[ends:-ends]
            self.dropped += len(middle) * (weight is not True)
            self.kept += events[:ends] + events[ends + len(middle) :]
        kept = set(map(id, self.kept))
        self._latest = {key: each for key, each in self._latest.items() if id(each) in kept}
        self._origins = sum(len(each.origins) for each in self.kept)
