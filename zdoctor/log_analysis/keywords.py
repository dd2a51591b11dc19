"""Find the lines of a block that may matter, without looking at each line in Python."""

from __future__ import annotations

import re
from functools import cache

from zdoctor.log_analysis import signatures
from zdoctor.log_analysis.phrases import LONG, TextSet

# A line that has none of these, nor a part of a signature, is only skimmed. Case is ignored.
_WORDS = (
    *(b"error", b"exception", b"traceback", b'file "', b"warn", b"retry", b"fail", b"fatal"),
    *(b"kill", b"signal", b"exit", b"abort", b"segmentation fault", b"terminat", b"what():"),
    *(b"could not", b"overflow", b"skip", b"enqueued", b"world", b"nranks", b"member:"),
    *(
        b"local_rank:",
        b"host  ",
        b"root cause (first",
        b"finish",
        b"complete",
        b"`trainer.fit` sto",
    ),
    *(b"train_runtime", b"deepspeed", b"critical", b"illegal instruction", b"(log: "),
)
_NONFINITE_NORM = re.compile(rb"_norm\W{1,5}(?:nan|inf)")
# What varies between the repeats of a line: digits, and the glyphs of a progress bar.
_VARYING = b"0123456789" + bytes(range(128, 256))


def line_forms(flat: bytes) -> set[bytes]:
    """Return the distinct lines of a lowercased block, without their numbers. Most have few."""
    return set(flat.translate(None, _VARYING).split(b"\n"))


def keywords_in(text: bytes) -> list[bytes]:
    """Return the keywords that a lowercased text contains."""
    return _keywords().found_in(text)


def keyword_offsets(flat: bytes, forms: set[bytes]) -> list[int]:
    """Return the sorted offsets of keywords in a lowercased block, followed by its length."""
    found = [len(flat), *(each.start() for each in _NONFINITE_NORM.finditer(flat))]
    for keyword in keywords_in(b"\n".join(forms)):
        at = flat.find(keyword)
        while at >= 0:
            found.append(at)
            end = flat.find(b"\n", at)
            at = flat.find(keyword, end) if end >= 0 else -1
    return sorted(found)


@cache
def _keywords() -> TextSet:
    # A long text costs nothing to look for and tells errors apart, even if it has one of the words.
    texts = (text.lower() for text in signatures.line_texts())
    return TextSet(
        [*_WORDS, *(t for t in texts if len(t) >= LONG or not any(w in t for w in _WORDS))]
    )
