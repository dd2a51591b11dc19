"""Finds the characters that a word processor or a web page puts in place of the shell's own."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from zdoctor.interpreter.shell.syntax import Assignment, Literal, Simple, Word

DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe58\ufe63\uff0d"
SPACES = "\u00a0\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a\u202f\u3000"
INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_QUOTES = {**dict.fromkeys("\u2018\u2019", "'"), **dict.fromkeys("\u201c\u201d\u201e", '"')}
# In other scripts than Latin, curly quotes and wide spaces are ordinary punctuation.
_STRAY = (
    f"(?<![^\\s=(])[{''.join(_QUOTES)}](?=[ -~]*([{''.join(_QUOTES)}]))|[{SPACES}{INVISIBLE}]"
    f"(?=[{SPACES}{INVISIBLE}]*(?:[\\0-~]|$))"
)


def in_commands(commands: list[Simple], text: str) -> Iterator[tuple[int, bool]]:
    """Yield the offset of each such character outside quotes, and whether it spoils a variable."""
    for command in commands:
        if text[command.start : command.end].isascii():
            continue
        name = next((word.source for word in command.words if isinstance(word, Word)), "")
        unquoted = {
            offset
            for part in _literals([*command.assignments, *command.words])
            for offset in range(part.start, part.start + len(part.text))
        }
        assigns = bool(command.assignments) or any(
            isinstance(word, Assignment) for word in command.words
        )
        assigns |= bool(re.match(r"\W*(export\W+)?\w+=", name))
        for found in re.compile(_STRAY).finditer(text, command.start, command.end):
            if found.start() in unquoted and name not in ("echo", "printf", ":"):
                yield found.start(), assigns
                if found[1]:
                    yield found.start(1), assigns


def _literals(words: Iterable[Word | Assignment]) -> Iterator[Literal]:
    for word in words:
        if isinstance(word, Assignment):
            yield from _literals([word.value] if isinstance(word.value, Word) else word.value)
        else:
            yield from (p for p in word.parts if isinstance(p, Literal) and not p.is_quoted)


def retyped(text: str, offsets: Iterable[int]) -> str:
    """Return the text with the intended character at each offset."""
    characters = list(text)
    for offset in offsets:
        characters[offset] = _QUOTES.get(text[offset], " ")
    return "".join(characters)


def in_flag(word: str) -> str | None:
    """Return the character that keeps a word from being the flag which it looks like, if any."""
    if word.isascii():
        return word if word == "\\" else None
    blanks = SPACES + INVISIBLE
    name = re.match(f"[{blanks}]*[-{DASHES}]+[A-Za-z][-\\w.{DASHES}]*(?=$|[={blanks}])", word, re.A)
    found = re.search(f"[{DASHES}{blanks}]", word[: name.end() + 1]) if name else None
    found = found or re.search(f"[{blanks}](?=--[a-z]|$)", word if " " not in word else "")
    return found[0] if found else None


def retyped_flag(word: str) -> str:
    """Return the flag that was meant. An editor turns two hyphens into one dash."""
    name, equals, value = word.strip(SPACES + INVISIBLE).partition("=")
    name = re.sub(f"^[-{DASHES}]+(?=\\w\\w)", "--", name)
    return re.sub(f"[{DASHES}]", "-", name) + equals + value
