"""Decide which blocks of a log to read line by line, so that no log takes much longer than another.

Handling a line in Python takes about a hundred times longer than skimming it, and a job can repeat
a warning or a caught traceback millions of times. So a log has an allowance of work, which grows
with its size. Once that is spent, a block is read only if it shows something new.
"""

from __future__ import annotations

import re

from zdoctor.log_analysis.keywords import keywords_in

# Work is counted in lines of a traceback. A log may take this much, and one more for every so many
# of its bytes.
_ALLOWANCE, _BYTES_PER_WORK = 50_000, 1500
# How far the allowance may be overdrawn for a new line, and for a new kind of error. In a flood of
# errors that each name another file every line is new, so the two need separate limits.
_OVERDRAFT_FOR_LINES, _OVERDRAFT_FOR_ERRORS = 30_000, 500_000
_MAX_REMEMBERED = 20_000
# The name of an exception, backwards: a pattern is fast only if it starts with plain text.
_CLASS_NAMES = re.compile(rb"rorre[a-z]{1,40}"), re.compile(rb"noitpecxe[a-z]{1,40}")
# The signs that a traceback was not caught.
_UNCAUGHT = (b", in <module>", b"]: traceback")


class RepeatFilter:
    """Keeps the account of work, and remembers what the log has shown since it ran out."""

    def __init__(self) -> None:
        self._balance = _ALLOWANCE
        self._lines: set[int] = set()
        self._errors: set[bytes] = set()

    @property
    def has_allowance(self) -> bool:
        return self._balance > 0

    def account(self, size: int, work: int) -> None:
        """Record that a block of `size` bytes took `work`."""
        self._balance += size // _BYTES_PER_WORK - work

    def is_new(self, forms: set[bytes]) -> bool:
        """Return whether a block with these `line_forms` is worth overdrawing the allowance."""
        if len(self._lines) > _MAX_REMEMBERED:
            self._lines.clear()
        new = [form for form in forms if hash(form) not in self._lines]
        self._lines.update(map(hash, new))
        text = b"\n".join(new)
        errors = {*keywords_in(text), *(each for each in _UNCAUGHT if each in text)}
        if not errors:
            return False
        backwards = text[::-1]
        errors.update(*(pattern.findall(backwards) for pattern in _CLASS_NAMES))
        limit = _OVERDRAFT_FOR_LINES if errors <= self._errors else _OVERDRAFT_FOR_ERRORS
        if self._balance < -limit:
            return False
        if len(self._errors) < _MAX_REMEMBERED:
            self._errors |= errors
        return True
