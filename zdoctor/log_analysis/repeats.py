"""Decide which blocks of a log to read line by line, so that no log takes much longer than another.

Handling a line in Python takes about a hundred times longer than skimming it, and a job can repeat
a warning or a caught traceback millions of times. So a log has an allowance of work, which grows
with its size. Once that is spent, a block is read only if it shows something new.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from zdoctor.log_analysis.keywords import Block

# Work is counted in lines of a traceback. A log may take this much, and one more for every so many
# of its bytes.
_ALLOWANCE, _BYTES_PER_WORK = 25_000, 4000
# How far the allowance may be overdrawn for a new line, and for a new kind of error. In a flood of
# errors that each name another file every line is new, so the two need separate limits.
_OVERDRAFT_FOR_LINES, _OVERDRAFT_FOR_ERRORS = 20_000, 300_000
_MAX_REMEMBERED = 20_000
# A traceback may cross the edge of a block, so this much is also read on each side of a new one.
_MARGIN_BYTES = 1 << 15
# What a dying job prints, as in `Block.text`. The third is `in <module>` as Docker escapes it.
_SIGNS_OF_FAILURE = (
    *(b"traceback (most recent", b"in <module>", b"in \\ucmodule\\ue", b"]: traceback"),
    *(b"terminate called", b"fatal python error", b"watchdog caught", b"srun: error"),
    *(b"cancelled at", b"failed (exitcode", b"exits with return code"),
)
# The name of an exception, backwards: a pattern is fast only if it starts with plain text.
_CLASS_NAMES = re.compile(rb":(?:rorre|noitpecxe)[a-z]{1,40}")


def choose_blocks(blocks: Iterator[Block], work: Callable[[], int]) -> Iterator[tuple[Block, bool]]:
    """Yield the log in parts, each with whether to read it. `work` returns the effort so far."""
    seen, allowance = _Seen(), _ALLOWANCE
    ahead = deque(islice(blocks, 2))
    follows_new, is_new = False, bool(ahead) and seen.add(ahead[0], -allowance)
    while ahead:
        block = ahead.popleft()
        ahead.extend(islice(blocks, 1))
        allowance += len(block.data) // _BYTES_PER_WORK
        if is_read := is_new or work() < allowance:
            yield block, True
        # What ends a job is at the end of its log, so the last block always counts as new.
        precedes_new = len(ahead) < 2 or seen.add(ahead[0], work() - allowance)
        if not is_read:
            yield from _margins(block, follows_new, precedes_new)
        follows_new, is_new = is_new, precedes_new


def _margins(block: Block, has_head: bool, has_tail: bool) -> Iterator[tuple[Block, bool]]:
    """Yield the parts of a block of which at most the two margins are to be read."""
    data = block.data
    start = block.flat.find(b"\n", _MARGIN_BYTES) + 1 or len(data) if has_head else 0
    end = block.flat.rfind(b"\n", 0, -_MARGIN_BYTES) + 1 if has_tail else len(data)
    if start >= end or not (has_head or has_tail):
        yield block, start >= end
        return
    parts = (data[:start], True), (data[start:end], False), (data[end:], True)
    yield from ((Block(part), is_read) for part, is_read in parts if part)


class _Seen:
    """The kinds of errors that a log has shown so far, and the lines that have a keyword."""

    def __init__(self) -> None:
        self._errors: set[bytes] = set()
        self._lines: set[int] = set()

    def add(self, block: Block, overdraft: int) -> bool:
        """Remember a block, and return whether it is new enough to add to `overdraft`."""
        is_flood = overdraft > _OVERDRAFT_FOR_LINES
        if overdraft > _OVERDRAFT_FOR_ERRORS or not (is_flood or block.keywords):
            return False
        # In a flood of distinct lines even the search for all keywords takes too long.
        errors = set() if is_flood else set(block.keywords)
        signs = [each for each in _SIGNS_OF_FAILURE if is_flood or any(k in each for k in errors)]
        errors.update(e for e in signs if e not in self._errors and block.text.find(e) >= 0)
        errors.update(_CLASS_NAMES.findall(block.text[::-1]))
        is_new = not errors <= self._errors
        if len(self._errors) < _MAX_REMEMBERED:
            self._errors |= errors
        if is_flood:
            return is_new
        if len(self._lines) > _MAX_REMEMBERED:
            self._lines.clear()
        lines = [form for form in block.forms if hash(form) not in self._lines]
        self._lines.update(map(hash, lines))
        text = b"\n".join(lines)
        return is_new or any(text.find(each) >= 0 for each in block.keywords)
