"""Search a text for many plain texts or regular expressions, most of which are not in it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import product

# An escape such as `\d`, a character class or a wildcard, but not an escaped punctuation mark.
_CLASS = re.compile(r"\\(\W)|\\\w|\[\^?(?:\\.|[^\]\\])+\]|[.^$]")
_CHOICE = re.compile(r"\((?:\?P<\w+>|(?!\?))([^()]*)\)(?![?*+{])")
_GROUP = re.compile(r"\([^()]*\)")
_REPEAT = re.compile(r".(?:[?*]|\{[\d,]+\})\??|\+\??")
# Escaped punctuation marks are moved to the private use area while the pattern is taken apart.
_SHIFT = 0xE000
_UNSHIFT = {_SHIFT + code: code for code in range(128)}
# Wherever a text of this length lies, it covers a whole aligned 8-byte word.
_LONG = 15


def required_texts(pattern: str) -> list[str]:
    """Return plain texts, of which every match of `pattern` contains at least one."""
    rest = _CLASS.sub(lambda found: chr(_SHIFT + ord(found[1])) if found[1] else "\0", pattern)
    # A choice between plain words is multiplied out, which gives longer texts.
    rest = _CHOICE.sub(lambda found: "\1" + found[1].replace("|", "\2") + "\1", rest)
    while _GROUP.search(rest):
        rest = _GROUP.sub("\0", rest)
    texts = []
    for alternative in _REPEAT.sub("\0", rest).split("|"):
        for parts in product(*(part.split("\2") for part in alternative.split("\1"))):
            # Digits end a text too, since logs are searched with their digits removed.
            texts.append(max(re.split(r"[\0\d]", "".join(parts)), key=len).translate(_UNSHIFT))
    return list(dict.fromkeys(texts))


class _TextSet:
    """Plain texts. One pass over a text's 8-byte words rules out nearly all of the long ones."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._short: list[bytes] = []
        self._long_by_word: dict[int, list[bytes]] = {}
        for text in set(texts):
            if len(text) < _LONG:
                self._short.append(text)
                continue
            for at in range(8):
                word = memoryview(text[at : at + 8]).cast("Q")[0]
                self._long_by_word.setdefault(word, []).append(text)

    def found_in(self, text: bytes) -> list[bytes]:
        words = self._long_by_word.keys() & memoryview(text)[: len(text) & ~7].cast("Q")
        long = {each for word in words for each in self._long_by_word[word]}
        # Unlike `find`, `in` first tries to read its operand as a number, which is slow.
        return [each for each in (*self._short, *long) if text.find(each) >= 0]


class Phrases:
    """Patterns, each of which is compiled and run only on a text that has a plain part of it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        self.indexes_by_text: dict[bytes, list[int]] = {}
        for index, pattern in enumerate(self._patterns):
            for text in required_texts(pattern):
                self.indexes_by_text.setdefault(text.encode(), []).append(index)
        self._texts = _TextSet(self.indexes_by_text)

    def search(self, text: str) -> Iterator[tuple[int, re.Match[str]]]:
        """Yield the index and the match of each pattern that is in `text`, in the list's order."""
        parts = self._texts.found_in(text.encode(errors="replace"))
        for index in sorted({index for part in parts for index in self.indexes_by_text[part]}):
            if found := re.search(self._patterns[index], text):
                yield index, found
