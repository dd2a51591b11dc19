"""Find out which ranks report an error in the blocks that are not read line by line.

When a large job fails, thousands of ranks print the same lines. Only their rank numbers are news,
and the rank that is missing among them is the suspect.
"""

from __future__ import annotations

import re

from zdoctor.log_analysis.keywords import Block
from zdoctor.log_analysis.prefixes import MAX_RANKS, Origin, PrefixParser, with_named_rank
from zdoctor.log_analysis.ranks import RankTable
from zdoctor.log_analysis.records import ErrorBuffer

_UNCAUGHT = re.compile(rb"\[rank(\d{1,6})\]: ([\w.]{1,160}: [^\r\n]{1,200})")


class RollCall:
    """Adds the ranks of unread blocks to the errors and timeouts that are already known."""

    def __init__(self, records: ErrorBuffer, rank_table: RankTable) -> None:
        self._records, self._rank_table, self._prefixes = records, rank_table, PrefixParser()
        # A rank fails only once, so more lines than this cannot be worth their time.
        self._lines_left = 2 * MAX_RANKS

    def take(self, block: Block) -> None:
        self._rank_table.is_partial = True
        if self._lines_left > 0 and block.text.find(b"]: traceback") >= 0:
            self._read_exceptions(block.data)
        if self._lines_left > 0 and block.text.find(b"watchdog caught") >= 0:
            self._read_timeouts(block.data)

    def _read_exceptions(self, data: bytes) -> None:
        found = _UNCAUGHT.findall(data)
        self._lines_left -= len(found)
        repeats = ((Origin(int(rank)), text.decode(errors="replace")) for rank, text in found)
        self._rank_table.has_roll_call |= self._records.add_repeats(repeats)

    def _read_timeouts(self, data: bytes) -> None:
        for line in data.splitlines():
            is_timeout = line.find(b"Watchdog caught") >= 0
            if is_timeout or line.find(b"enqueued") >= 0:
                self._lines_left -= 1
                for origin, text, _ in self._prefixes.split(line[:2000].decode(errors="replace")):
                    self._note(with_named_rank(origin, text), text, is_timeout)

    def _note(self, origin: Origin, text: str, is_timeout: bool) -> None:
        table = self._rank_table
        table.add_origin(origin)
        table.scan_line(origin, text)
        if is_timeout and origin.rank is not None:
            table.timed_out_unread.add(origin.rank)
            table.has_roll_call = True
