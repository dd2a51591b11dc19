"""Find the lines of a block that may matter, without looking at each line in Python."""

from __future__ import annotations

import re
from functools import cache, cached_property

from zdoctor.log_analysis import signatures

# A line that has none of these, nor a part of a signature, is only skimmed. Case is ignored.
_WORDS = (
    *(b"error", b"exception", b"traceback", b'file "', b"warn", b"retry", b"fail", b"fatal"),
    *(b"kill", b"signal", b"exit", b"abort", b"segmentation fault", b"terminat", b"what():"),
    *(b"could not", b"overflow", b"skip", b"enqueued", b"world", b"nranks", b"member:"),
    *(b"local_rank:", b"host  ", b"root cause (first", b"finish", b"complete", b"training done"),
    *(b"`trainer.fit` sto", b"train_runtime", b"deepspeed", b"critical", b"illegal instruction"),
    b"(log: ",
)
_NONFINITE_NORM = re.compile(rb"_norm\W{1,5}(?:nan|inf)")
# What varies between the repeats of a line: digits, and the glyphs of a progress bar.
_VARYING = b"0123456789" + bytes(range(128, 256))
_ONLY_LETTERS = bytes(code if bytes([code]).islower() else 32 for code in range(256))


class Block:
    """A part of a log, and the ever smaller forms in which it is searched for keywords."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        # Every line of the reference trainer's metrics has this, which has the keyword "skip".
        self.flat = data.lower().replace(b"\r", b"\n").replace(b'"skipped": false', b"_" * 16)

    @cached_property
    def forms(self) -> set[bytes]:
        """The distinct lines, without their numbers. Most blocks have few."""
        return set(self.flat.translate(None, _VARYING).split(b"\n"))

    @cached_property
    def text(self) -> bytes:
        """The `forms`, joined."""
        return b"\n".join(self.forms)

    @cached_property
    def words(self) -> set[bytes]:
        """The distinct runs of letters, of which even a block of prose has few."""
        return set(self.text.translate(_ONLY_LETTERS).split())

    @cached_property
    def keywords(self) -> list[bytes]:
        """The keywords that the block contains."""
        vocabulary = b" %b " % b" ".join(self.words)
        return [
            keyword
            for keyword, whole_words, ends in _keywords()
            if whole_words <= self.words
            and all(vocabulary.find(each) >= 0 for each in ends)
            and self.text.find(keyword) >= 0
        ]

    def keyword_offsets(self) -> list[int]:
        """Return the sorted offsets of keywords, followed by the block's length."""
        flat = self.flat
        found = [len(flat), *(each.start() for each in _NONFINITE_NORM.finditer(flat))]
        for keyword in self.keywords:
            at = flat.find(keyword)
            while at >= 0:
                found.append(at)
                end = flat.find(b"\n", at)
                at = flat.find(keyword, end) if end >= 0 else -1
        return sorted(found)


@cache
def _keywords() -> list[tuple[bytes, set[bytes], list[bytes]]]:
    """Return each keyword, the whole words in it, and its ends, which may be parts of words."""
    texts = {text.lower() for text in signatures.line_texts()}
    texts = {text for text in texts if not any(word in text for word in _WORDS)}
    keywords = []
    for keyword in texts.union(_WORDS):
        first, *others = keyword.translate(_ONLY_LETTERS).split(b" ")
        ends = [first + b" ", b" " + others[-1]] if others else [first]
        keywords.append((keyword, set(others[:-1]) - {b""}, sorted(ends, key=len, reverse=True)))
    return keywords
