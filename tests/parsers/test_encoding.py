"""Decoding a user's file, and naming the cause when it is not UTF-8."""

import pytest

from zdoctor.parsers.encoding import decode, utf8_bom, why_not_utf8

TEXT = "a: 1\nb: é\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_unicode_encoding_decodes_to_the_same_text(encoding):
    data = TEXT.encode(encoding)
    assert decode(data) == TEXT
    assert utf8_bom(data) == ("\ufeff" if encoding == "utf-8-sig" else "")


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", None),
        (TEXT.encode(), None),
        (TEXT.encode("utf-8-sig"), None),
        (TEXT.encode("utf-16"), (1, "encoded as UTF-16, not UTF-8")),
        (TEXT.encode("utf-16-le"), (1, "encoded as UTF-16, not UTF-8")),
        (TEXT.encode("utf-32"), (1, "encoded as UTF-32, not UTF-8")),
        (TEXT.encode("latin-1"), (2, "not UTF-8: it has the byte 0xe9")),
        (b"\xef\xbb\xbfa\n\xe9", (2, "not UTF-8: it has the byte 0xe9")),
    ],
)
def test_the_encoding_or_the_first_bad_byte_is_named(data, problem):
    assert why_not_utf8(data) == problem
