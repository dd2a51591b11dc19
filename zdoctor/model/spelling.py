"""Suggests the valid name that a misspelled one probably stands for."""

from collections.abc import Iterable

_MIN_SIMILARITY = 0.8


def nearest(name: str, valid: Iterable[str]) -> str | None:
    import difflib  # Most checks find nothing misspelled.

    by_letters = {_letters(each): each for each in valid}
    close = difflib.get_close_matches(_letters(name), by_letters, 1, _MIN_SIMILARITY)
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    return name[:100].lower().replace("-", "_")


def is_typo_of(name: str, valid: str) -> bool:
    """Whether one letter is missing, added, changed or swapped, in a name of 7 or more."""
    if min(len(name), len(valid)) < 7 or abs(len(name) - len(valid)) > 1 or name == valid:
        return False
    pairs = enumerate(zip(name + "\0", valid + "\1", strict=False))
    same = next(index for index, (one, other) in pairs if one != other)
    one, other = name[same:], valid[same:]
    if any(character.isdigit() for character in one[:1] + other[:1]):
        return False
    is_swap = one[:2] == other[1::-1] and one[2:] == other[2:]
    return is_swap or one[1:] in (other, other[1:]) or one == other[1:]
