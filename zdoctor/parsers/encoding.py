"""Turns the bytes of a user's file into text, and explains why a file is not UTF-8."""

from __future__ import annotations

import codecs
import json
from typing import NamedTuple


class EncodingProblem(NamedTuple):
    """Why a file is not UTF-8. `cause` completes the sentence "The file is ..."."""

    line: int
    cause: str


def decode(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop the byte-order mark if there is one."""
    return data.decode(json.detect_encoding(data), errors)


def utf8_bom(data: bytes) -> str:
    """Return the UTF-8 byte-order mark that `decode` drops from `data`, or "" if there is none."""
    return "\ufeff" if data.startswith(codecs.BOM_UTF8) else ""


def wide_encoding(data: bytes) -> str | None:
    """Return "UTF-16" or "UTF-32" for a file in that encoding. The first four bytes are enough."""
    name = json.detect_encoding(data)
    return None if name.startswith("utf-8") else name[:6].upper()


def why_not_utf8(data: bytes) -> EncodingProblem | None:
    """Name the file's encoding or its first bad byte. Return None for valid UTF-8."""
    if name := wide_encoding(data):
        return EncodingProblem(1, f"encoded as {name}, not UTF-8")
    try:
        decode(data)
    except UnicodeDecodeError as error:
        # The error's offsets refer to `error.object`, which has no byte-order mark.
        line = error.object.count(b"\n", 0, error.start) + 1
        return EncodingProblem(
            line, f"not UTF-8: it has the byte 0x{error.object[error.start]:02x}"
        )
    return None
