"""Matches and edits text with shell patterns, as `case` and `${name#pattern}` do."""

from __future__ import annotations

import fnmatch
import re

from zdoctor.interpreter.shell.text import HOLE

_MAX_TEXT, _MAX_PATTERN = 500, 80
_SPECIAL = re.compile(r"[*?\[]")


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", text)


def _is_supported(pattern: str) -> bool:
    return len(pattern) <= _MAX_PATTERN and not (
        HOLE.search(pattern) or re.search(r"\[:|[?*+@!]\(", pattern)
    )


def _fits(text: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text, pattern.replace("[^", "[!"))


def match(text: str, pattern: str) -> bool | None:
    """Return whether the text matches, or None if that depends on a hole."""
    if not HOLE.search(text + " " + pattern) and not _SPECIAL.search(pattern):
        return text == pattern
    if not _is_supported(pattern):
        return None
    if not (hole := HOLE.search(text)):
        return _fits(text, pattern)
    if not re.search(r"[?\[]", pattern) and _fits(HOLE.sub("\0", text), pattern):
        return True
    head, wanted = text[: hole.start()], _SPECIAL.split(pattern)[0]
    if wanted == pattern and len(head) > len(wanted):
        return False
    return None if head.startswith(wanted) or wanted.startswith(head) else False


def remove(text: str, operator: str, pattern: str) -> str | None:
    """Apply `#`, `##`, `%` or `%%`, or return None if the result is unknown."""
    if len(text) > _MAX_TEXT or not _is_supported(pattern):
        return None
    is_prefix, has_hole = operator[0] == "#", HOLE.search(text) is not None
    if has_hole and len(operator) == 2:
        return None
    masked = HOLE.sub(lambda found: "\0" * len(found[0]), text)
    for size in range(len(text) + 1)[:: -1 if len(operator) == 2 else 1]:
        cut = size if is_prefix else len(text) - size
        removed = masked[:cut] if is_prefix else masked[cut:]
        if "\0" in removed:
            return None
        if _fits(removed, pattern):
            return text[cut:] if is_prefix else text[:cut]
    return text


def replace(text: str, operator: str, pattern: str, replacement: str) -> str | None:
    """Apply `/` or `//` with a pattern of fixed length, or return None."""
    is_plain = operator in ("/", "//") and "*" not in pattern and _is_supported(pattern)
    if not (is_plain and pattern) or HOLE.search(text) or len(text) * len(replacement) > 100_000:
        return None
    regex = fnmatch.translate(pattern.replace("[^", "[!"))[:-2]
    return re.sub(regex, lambda _: replacement, text, count=int(operator == "/"))
