"""The right name that a wrong one was probably meant to be."""

import difflib
from collections.abc import Iterable

_LEAST_LIKENESS = 0.8


def nearest(name: str, valid: Iterable[str]) -> str | None:
    by_letters = {_letters(each): each for each in valid}
    close = difflib.get_close_matches(_letters(name), by_letters, 1, _LEAST_LIKENESS)
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    return name[:100].lower().replace("-", "_")
