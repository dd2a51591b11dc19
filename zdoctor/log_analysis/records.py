"""Records of the errors in a log, and a buffer of bounded size that collects them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from zdoctor.log_analysis.prefixes import MAX_RANKS, Origin
from zdoctor.log_analysis.signatures import Signature
from zdoctor.model.values import Location

# A hint that an error was handled, from its own line or from the line before it.
HandledAs = Literal["ignored", "retried", "warned"] | None
_MAX_RECORDS = 400
_MAX_ORIGINS = 2 * MAX_RANKS
_NUMBER = re.compile(r"0x[\da-f]+|\d+")
# A job has recovered from a caught error once it prints this many more progress lines.
RECOVERY_LINES = 3


@dataclass
class ErrorRecord:
    """An error found in a log: an exception, a known message or the report of a process's exit.

    Repeats that are printed close together, as when every rank raises the same exception, are
    merged into one record.
    """

    line: int
    origin: Origin
    text: str
    signature: Signature | None
    # The number of progress lines (steps, losses, progress bars) before the error.
    progress: int
    # Whether the error ended its process, judging by the error's own lines.
    is_fatal: bool = False
    # Whether it has the `[rankN]:` prefix of torch's excepthook, which runs only for uncaught
    # exceptions.
    from_excepthook: bool = False
    # Whether the traceback starts at the entry point of a process.
    from_entry_point: bool = False
    handled_as: HandledAs = None
    # Whether it is only a logger's ERROR line, with no traceback and no signature.
    is_log_message: bool = False
    # Whether it is a launcher's report of the first process that failed.
    is_first_failure: bool = False
    # The traceback's frames, one "path function" per line.
    frames: str = ""
    # The innermost frames that are not in a library, outermost first.
    user_frames: tuple[Location, ...] = ()
    # The exception's message with its later lines, of which `text` may leave some out.
    message: str = ""
    # Whether it was raised `from` the exception before it in its chain.
    has_direct_cause: bool = False
    # The line number and text of each other exception in its chain.
    chain: list[tuple[int, str]] = field(default_factory=list)
    # How many repeats were merged into this record, and which processes printed them.
    count: int = 1
    origins: set[Origin] = field(default_factory=set)
    # Equal for records of the same error.
    key: str = field(init=False)

    def __post_init__(self) -> None:
        self.origins.add(self.origin)
        self.message = self.message or self.text
        is_specific = self.signature and self.signature.kind != "common"
        self.key = self.name if is_specific else _NUMBER.sub("N", self.text[:120])

    @property
    def name(self) -> str:
        """The name under which the error is reported: a rule's name or `log/...`."""
        return self.signature.name if self.signature else "log/unrecognised-error"

    @property
    def kind(self) -> str:
        """The signature's `Kind`. An unrecognised error counts as "common"."""
        return self.signature.kind if self.signature else "common"


class ErrorBuffer:
    """Collects error records, merges repeats, and evicts records when there are too many."""

    def __init__(self) -> None:
        self.kept: list[ErrorRecord] = []
        # The number of evicted records, apart from those that the job clearly recovered from.
        self.dropped = 0
        self._latest: dict[object, ErrorRecord] = {}
        self._origin_count = 0

    def add(self, record: ErrorRecord) -> None:
        """Store `record`, or merge it into a recent record of the same error."""
        # Do not merge the first failures that different launchers report, since each names a
        # different rank.
        failed_process = record.origin if record.is_first_failure else None
        key = record.key, record.is_fatal, record.from_excepthook, record.handled_as, failed_process
        duplicate = self._latest.get(key)
        if duplicate and abs(record.progress - duplicate.progress) < RECOVERY_LINES:
            count, origins = duplicate.count + 1, duplicate.origins
            if record.origin not in origins and self._origin_count < _MAX_ORIGINS:
                origins.add(record.origin)
                self._origin_count += 1
            # Tracebacks are not emitted in line order, so keep the details of the earliest one.
            if record.line < duplicate.line:
                vars(duplicate).update(vars(record))
            duplicate.count, duplicate.origins = count, origins
            return
        self._latest[key] = record
        self.kept.append(record)
        if len(self.kept) > _MAX_RECORDS:
            self._evict(record.progress)

    def add_repeats(self, repeats: Iterable[tuple[Origin, str]]) -> bool:
        """Add each process to the uncaught exception that starts like its text, if there is one.

        Return whether there was one for any process.
        """
        uncaught = {_start(each.message): each for each in self.kept if each.from_excepthook}
        has_match = False
        for origin, text in repeats:
            if (record := uncaught.get(_start(text))) and self._origin_count < _MAX_ORIGINS:
                self._origin_count += origin not in record.origins
                record.origins.add(origin)
                has_match = True
        return has_match

    def _evict(self, progress: int) -> None:
        """Keep only the earliest and the latest records of each category."""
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


def _start(message: str) -> str:
    return _NUMBER.sub("N", message[:120].partition("\n")[0])[:60].rstrip()
