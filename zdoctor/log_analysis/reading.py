"""Stream a log in blocks of bytes, and decode only the lines that may matter.

Lines that contain a keyword are decoded and passed on one by one. The stretches between them,
mostly progress lines, are passed on in bulk to be skimmed. So are whole blocks that `repeats` turns
down.
"""

from __future__ import annotations

import contextlib
import gzip
import re
import sys
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, Protocol

from zdoctor.log_analysis.keywords import Block
from zdoctor.log_analysis.repeats import choose_blocks
from zdoctor.model.errors import UsageError

BLOCK_BYTES = 1 << 18
# If a line is more than twice this long, only this many bytes at each end are read.
_END_BYTES = 3000
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,512}(?:\x07|\x1b\\))")
_CONTROL = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_DECOMPRESSORS = {b"BZh9": "bzcat", b"\xfd7zXZ": "xzcat", b"\x28\xb5\x2f\xfd": "zstdcat"}


class LineHandler(Protocol):
    """Receives the lines of a log from `LogReader.scan`."""

    # The effort so far, in lines of a traceback.
    work: int

    def needs_every_line(self, line_number: int) -> bool:
        """Return whether lines without a keyword are needed here too, as inside a traceback."""

    def scan_line(self, line_number: int, text: str, line_start: str, has_keyword: bool) -> None:
        """Handle one line.

        If `text` follows a carriage return, as in a progress bar, `line_start` is the beginning of
        the physical line, which has the launcher's prefix. Otherwise it is empty.
        """

    def skim(self, line_number: int, lines: bytes) -> None:
        """Handle lowercased lines that have no keyword, the first of which is `line_number`."""

    def pass_over(self, line_number: int, block: Block) -> None:
        """Handle lines that are not read one by one, though they may have keywords."""


class LogReader:
    """Reads a plain or gzipped log from a file, or from standard input if the path is "-"."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = "<stdin>" if path == "-" else path
        self.lines = 0
        self.is_binary = False
        # The number of bytes that were passed over as repeats.
        self.repeated_bytes = 0
        # Why the log could not be read to its end, worded to follow the log's name.
        self.read_error: str | None = None

    def scan(self, handler: LineHandler) -> None:
        """Pass the whole log to `handler`. Raise UsageError if it is empty or cannot be read.

        Lines are numbered as by `grep -n`: a carriage return splits the text, but does not advance
        the line number.
        """
        line_number, line_start, at_line_start, is_empty = 1, b"", True, True
        for each, is_wanted in choose_blocks(map(Block, self._blocks()), lambda: handler.work):
            block = each.data
            if is_empty and block.strip():
                is_empty = False
                self.is_binary = len(block.translate(None, _CONTROL)) < 0.95 * len(block)
            line_start = block[:200] if at_line_start else line_start
            if is_wanted:
                line_number = _scan_block(each, line_number, line_start, at_line_start, handler)
            else:
                handler.pass_over(line_number, each)
                line_number += block.count(b"\n")
                self.repeated_bytes += len(block)
            at_line_start = block.endswith(b"\n")
            if (start := block.rfind(b"\n") + 1) > 0:
                line_start = block[start : start + 200]
        if is_empty:
            raise UsageError(f"{self.name} {self.read_error or 'is empty'}.")
        self.lines = line_number - at_line_start

    def _blocks(self) -> Iterator[bytes]:
        """Yield cleaned blocks that end at a line break, unless a line is longer than a block."""
        rest = b""
        for chunk in self._chunks():
            data = rest + chunk.replace(b"\0", b"")
            # A carriage return at the very end may be half of a CRLF.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - cut > BLOCK_BYTES:
                cut = len(data) - _END_BYTES
            rest = data[cut:]
            if cut:
                yield clean(data[:cut])
        if rest:
            yield clean(rest)

    def _chunks(self) -> Iterator[bytes]:
        try:
            with self._open() as file:
                start = file.peek(8)
                for magic, tool in _DECOMPRESSORS.items():
                    if start.startswith(magic):
                        raise UsageError(
                            f"{self.name} is compressed; run `{tool} FILE | zdoctor triage`."
                        )
                # Unlike `read`, `read1` returns the data that precedes the damage in an archive.
                read = gzip.open(file).read1 if start[:2] == b"\x1f\x8b" else file.read  # noqa: SIM115
                yield from iter(lambda: read(BLOCK_BYTES), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.read_error = f"is a damaged gzip file ({error})"
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror or error}.") from error

    def _open(self) -> contextlib.AbstractContextManager[Any]:
        if self.path != "-":
            return open(self.path, "rb")
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("give the path of a log, or pipe a log to standard input.")
        return contextlib.nullcontext(sys.stdin.buffer)


def clean(block: bytes) -> bytes:
    """Remove terminal escape sequences, and convert CRLF to LF and no-break spaces to spaces."""
    if b"\xa0" in block:
        block = block.replace(b"\xc2\xa0", b" ")
    if b"\x1b" in block:
        block = _ESCAPE.sub(b"", block)
    return block.replace(b"\r\n", b"\n") if b"\r" in block else block


def _scan_block(
    whole: Block, line_number: int, line_start: bytes, at_line_start: bool, handler: LineHandler
) -> int:
    """Pass one block to `handler`, and return the line number at which the next block starts."""
    block, flat = whole.data, whole.flat
    offsets, at, searched_to = whole.keyword_offsets(), 0, 0
    while at < len(block):
        hit = offsets[bisect_left(offsets, at)]
        if not handler.needs_every_line(line_number):
            start = hit if hit == len(block) else flat.rfind(b"\n", at, hit) + 1
            if start > at:
                handler.skim(line_number, flat[at:start])
                line_number += block.count(b"\n", at, start)
                at = start
                continue
        end = flat.find(b"\n", at)
        end = len(block) if end < 0 else end
        text = block[at:end]
        if len(text) > 2 * _END_BYTES:
            text = text[:_END_BYTES] + b" ... " + text[-_END_BYTES:]
        inherited_start = ""
        if not (block[at - 1] == 10 if at else at_line_start):
            if (start := block.rfind(b"\n", searched_to, at) + 1) > 0:
                line_start = block[start : start + 200]
            inherited_start, searched_to = (
                line_start.partition(b"\r")[0].decode(errors="replace"),
                at,
            )
        handler.scan_line(line_number, text.decode(errors="replace"), inherited_start, hit < end)
        line_number += block[end : end + 1] == b"\n"
        at = end + 1
    return line_number
