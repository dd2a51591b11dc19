"""ANSI colours for the text reports."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TextIO

# Takes a role from `_CODES` and text that is already printable, and returns the text to print.
Paint = Callable[[str, str], str]

_RED, _GREEN, _YELLOW, _CYAN = "1;31", "1;32", "1;33", "1;36"
_CODES = {
    # Severities.
    **{"error": _RED, "warning": _YELLOW, "note": _CYAN},
    # Statuses.
    **{"pass": _GREEN, "fail": _RED, "unknown": _YELLOW, "skipped": "2"},
    # Parts of a report.
    **{"heading": "1", "location": "1", "gutter": "1;34", "help": _CYAN},
    # Stretches of the memory bar.
    **{"parameters": "34", "gradients": "35", "optimizer": "36", "activations": "33"},
    **{"other": "32", "cached": "2", "context": "2", "free": "2"},
    # Lines of a diff.
    **{"added": "32", "removed": "31"},
}


def plain(role: str, text: str) -> str:
    return text


def ansi(role: str, text: str) -> str:
    return f"\x1b[{_CODES[role]}m{text}\x1b[0m"


def paint_for(stream: TextIO) -> Paint:
    """Use colour on a terminal or under FORCE_COLOR, and never under NO_COLOR."""
    if os.environ.get("NO_COLOR"):
        return plain
    is_terminal = stream.isatty() and os.environ.get("TERM") != "dumb"
    return ansi if is_terminal or os.environ.get("FORCE_COLOR") else plain


def diff_line(line: str, paint: Paint) -> str:
    role = {"+": "added", "-": "removed"}.get(line[:1])
    return paint(role, line) if role else line
