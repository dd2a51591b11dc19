"""The errors that a log has shown, kept within a fixed size however long it is."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Literal

from zdoctor.log_analysis.prefixes import MAX_RANKS, Origin
from zdoctor.log_analysis.signatures import Signature
from zdoctor.model.values import Location

# What the line before an error, or its own, says of it.
HandledAs = Literal["ignored", "retried", "warned"] | None
_MAX_RECORDS = 400
_MAX_ORIGINS = 2 * MAX_RANKS
_NUMBER = re.compile(r"0x[\da-f]+|\d+")
# After this many lines of progress, the job has outlived an error that something caught.
RECOVERY_LINES = 3


@dataclass
class ErrorRecord:
    line: int
    origin: Origin
    text: str
    signature: Signature | None
    # The lines of progress before it.
    progress: int
    # Whether it ended its process, as far as its own lines show.
    is_fatal: bool = False
    # Printed by torch's excepthook, which runs only for an exception that nothing caught.
    from_excepthook: bool = False
    # Whether its traceback starts where a process does.
    from_entry_point: bool = False
    handled_as: HandledAs = None
    # A logger's line that says ERROR, and no more.
    is_log_message: bool = False
    # A launcher's report of the first process that failed.
    is_first_failure: bool = False
    frames: str = ""
    user_frame: Location | None = None
    # The other exceptions of its chain.
    chain: list[tuple[int, str]] = field(default_factory=list)
    count: int = 1
    origins: set[Origin] = field(default_factory=set)
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.origins.add(self.origin)
        is_specific = self.signature and self.signature.kind != "common"
        self.key = self.name if is_specific else _NUMBER.sub("N", self.text[:120])

    @property
    def name(self) -> str:
        return self.signature.name if self.signature else "log/unrecognised-error"

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else "common"


class ErrorBuffer:
    def __init__(self) -> None:
        self.kept: list[ErrorRecord] = []
        # Those dropped that the job had not plainly outlived.
        self.dropped = 0
        self._latest: dict[object, ErrorRecord] = {}
        self._origin_count = 0

    def add(self, record: ErrorRecord) -> None:
        # Each launcher's root cause counts, since each names another rank.
        failed_process = record.origin if record.is_first_failure else None
        key = record.key, record.is_fatal, record.from_excepthook, record.handled_as, failed_process
        duplicate = self._latest.get(key)
        if duplicate and abs(record.progress - duplicate.progress) < RECOVERY_LINES:
            count, origins = duplicate.count + 1, duplicate.origins
            if record.origin not in origins and self._origin_count < _MAX_ORIGINS:
                origins.add(record.origin)
                self._origin_count += 1
            # Tracebacks end in another order than they are complete.
            if record.line < duplicate.line:
                vars(duplicate).update(vars(record))
            duplicate.count, duplicate.origins = count, origins
            return
        self._latest[key] = record
        self.kept.append(record)
        if len(self.kept) > _MAX_RECORDS:
            self._evict(record.progress)

    def _evict(self, progress: int) -> None:
        """Keeps the earliest and the latest of each weight."""
        by_category: dict[object, list[ErrorRecord]] = {}
        for each in sorted(self.kept, key=lambda each: each.line):
            is_recovered = not each.is_fatal and progress - each.progress >= RECOVERY_LINES
            category: object = is_recovered or (
                each.kind,
                each.is_fatal,
                each.is_log_message,
                bool(each.handled_as),
            )
            by_category.setdefault(category, []).append(each)
        per_end = max(_MAX_RECORDS // (4 * len(by_category)), 1)
        self.kept = []
        for category, records in by_category.items():
            middle = records[per_end:-per_end]
            self.dropped += len(middle) * (category is not True)
            self.kept += records[:per_end] + records[per_end + len(middle) :]
        kept = set(map(id, self.kept))
        self._latest = {key: each for key, each in self._latest.items() if id(each) in kept}
        self._origin_count = sum(len(each.origins) for each in self.kept)
