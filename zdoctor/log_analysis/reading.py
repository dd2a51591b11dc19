"""A log as clean blocks of bytes, and the walk that picks out the lines worth decoding."""

from __future__ import annotations

import contextlib
import gzip
import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, Protocol

from zdoctor.model.errors import UsageError

BLOCK_BYTES = 1 << 18
# Of a line longer than twice this, only the two ends are read.
_END_BYTES = 3000
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))")
_CONTROL = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_PACKED = {b"BZh9": "bzcat", b"\xfd7zXZ": "xzcat", b"\x28\xb5\x2f\xfd": "zstdcat"}
# A line with none of these, in any case, is only skimmed. Python takes a hundred times longer
# over a line than `find` does, and most lines are progress.
_MARKS = (
    *(b"error", b"exception", b"traceback", b'file "', b"warn", b"retry", b"fail", b"fatal"),
    *(b"kill", b"signal", b"exit", b"abort", b"segmentation", b"terminat", b"what():", b"xid"),
    *(b"timeout", b"out of memory", b"no space", b"not found", b"no such", b"could not"),
    *(b"overflow", b"skip", b"enqueued", b"world", b"nranks", b"member:"),
    *(b"local_rank:", b"host  ", b"root cause", b"finish", b"complete", b"fit`", b"runtime"),
    *(b"deepspeed", b"critical", b"interrupt", b"quota", b"illegal", b"(log: "),
)
_LOST_NORM = re.compile(rb"_norm\W{1,5}(?:nan|inf)")


class Listener(Protocol):
    def is_attentive(self, number: int) -> bool:
        """Whether it wants every line for now, as inside a traceback."""

    def hear(self, number: int, text: str, lead: str, is_marked: bool) -> None:
        """One line. If a carriage return came before it, `lead` is how the whole line began."""

    def skim(self, number: int, lines: bytes) -> None:
        """Unmarked lines, in lower case. `number` is that of the first."""


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "<stdin>" if path == "-" else path
        self.lines = 0
        self.is_binary = False
        # Why the end could not be read.
        self.damage: str | None = None

    def play(self, listener: Listener) -> None:
        """Lines are numbered as by `grep -n`: a carriage return parts them, but starts none."""
        number, lead, is_fresh, is_blank = 1, b"", True, True
        for block in self._blocks():
            if is_blank and block.strip():
                is_blank = False
                self.is_binary = len(block.translate(None, _CONTROL)) < 0.95 * len(block)
            lead = block[:200] if is_fresh else lead
            number = _walk(block, number, lead, is_fresh, listener)
            is_fresh = block.endswith(b"\n")
            if (start := block.rfind(b"\n") + 1) > 0:
                lead = block[start : start + 200]
        if is_blank:
            raise UsageError(f"{self.name} {self.damage or 'is empty'}.")
        self.lines = number - is_fresh

    def _blocks(self) -> Iterator[bytes]:
        rest = b""
        for chunk in self._chunks():
            data = rest + chunk.replace(b"\0", b"")
            # A carriage return at the very end may be half of a CRLF.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - cut > BLOCK_BYTES:
                cut = len(data) - _END_BYTES
            rest = data[cut:]
            if cut:
                yield _cleaned(data[:cut])
        if rest:
            yield _cleaned(rest)

    def _chunks(self) -> Iterator[bytes]:
        try:
            with self._opened() as file:
                start = file.peek(8)
                for magic, tool in _PACKED.items():
                    if start.startswith(magic):
                        raise UsageError(f"{self.name} is compressed: pipe it in through {tool}.")
                # Unlike `read`, `read1` hands over what comes before the damage in an archive.
                read = gzip.open(file).read1 if start[:2] == b"\x1f\x8b" else file.read  # noqa: SIM115
                yield from iter(lambda: read(BLOCK_BYTES), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = f"is a damaged gzip file ({error})"
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror or error}.") from error

    def _opened(self) -> contextlib.AbstractContextManager[Any]:
        if self.path != "-":
            return open(self.path, "rb")
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("name a log, or pipe one in.")
        return contextlib.nullcontext(sys.stdin.buffer)


def _cleaned(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _ESCAPE.sub(b"", block)
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block


def _walk(block: bytes, number: int, lead: bytes, is_fresh: bool, listener: Listener) -> int:
    flat = block.lower().replace(b"\r", b"\n")
    marks, at, led = _marks(flat), 0, 0
    while at < len(block):
        mark = marks[bisect_left(marks, at)]
        if not listener.is_attentive(number):
            start = mark if mark == len(block) else flat.rfind(b"\n", at, mark) + 1
            if start > at:
                listener.skim(number, flat[at:start])
                number += block.count(b"\n", at, start)
                at = start
                continue
        end = flat.find(b"\n", at)
        end = len(block) if end < 0 else end
        text = block[at:end]
        if len(text) > 2 * _END_BYTES:
            text = text[:_END_BYTES] + b" ... " + text[-_END_BYTES:]
        begun = ""
        if not (block[at - 1] == 10 if at else is_fresh):
            if (start := block.rfind(b"\n", led, at) + 1) > 0:
                lead = block[start : start + 200]
            begun, led = lead.partition(b"\r")[0].decode(errors="replace"), at
        listener.hear(number, text.decode(errors="replace"), begun, mark < end)
        number += block[end : end + 1] == b"\n"
        at = end + 1
    return number


def _marks(flat: bytes) -> list[int]:
    # It stands in every line of our own metrics.
    flat = flat.replace(b'"skipped": false', b"_" * 16)
    found = [len(flat), *(each.start() for each in _LOST_NORM.finditer(flat))]
    # Without their digits, a block's lines are a few that repeat, and most marks are in none.
    distinct = b"\n".join(set(flat.translate(None, b"0123456789").split(b"\n")))
    for mark in _MARKS:
        at = flat.find(mark) if mark in distinct else -1
        while at >= 0:
            found.append(at)
            end = flat.find(b"\n", at)
            at = flat.find(mark, end) if end >= 0 else -1
    return sorted(found)
