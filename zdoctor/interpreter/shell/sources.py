"""Shell code from a file or from expanded text, parsed and with the faults in its characters."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

from zdoctor.interpreter.shell import pasted
from zdoctor.interpreter.shell.commands import Script
from zdoctor.interpreter.shell.parser import Parsed, parse
from zdoctor.interpreter.shell.text import HOLE, Text, joined, lines
from zdoctor.model.launch import StrayCharacter
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Unparsable

_PLACEHOLDER = re.compile(r"(?<!<)<[^\s<>(&][^<>\n]*>")
_OTHER_SHELL = re.compile(r"#!.*\b(zsh|t?csh|fish|m?ksh)\b")
_TEMPLATE = re.compile(r"\{%-? *(if|for|set)\b|(?<!\$)\{\{ .* \}\}")
_MAX_PLACEHOLDERS = 30
_parse = lru_cache(maxsize=64)(parse)


class Source:
    """Shell code, in which each offset has a location."""

    def __init__(self, pieces: Text, path: str | None = None) -> None:
        """`path` is None for code that a script builds, as for `eval`."""
        self.text, self.path, self._pieces = joined(pieces), path, pieces
        self._starts = [0, *accumulate(len(piece.text) for piece in pieces)]

    @classmethod
    def of_file(cls, path: str, text: str) -> Source:
        return cls(lines(text, Location(path)), path)

    def locate(self, offset: int) -> Location:
        index = min(bisect_right(self._starts, offset), len(self._pieces)) - 1
        path, line, column = self._pieces[index].at
        return Location(path, line, column + offset - self._starts[index])

    def directives(self) -> Iterator[tuple[str, Location, bool]]:
        """Yield each `#SBATCH` line, its location, and whether a command comes before it."""
        first = re.search(r"^[ \t]*[^#\s]", self.text, re.M) if "#SBATCH" in self.text else None
        for found in re.finditer(r"^#SBATCH(.*)", self.text, re.M):
            is_late = first is not None and first.start() < found.start()
            if not (is_late and self._is_quoted(found.start())):
                yield found[1], self.locate(found.start()), is_late

    def _is_quoted(self, offset: int) -> bool:
        """Return whether an offset is in a string or here-document, as for a script to submit."""
        parsed = _parse(self.text)
        spans = [*parsed.documents, *((each.start, each.end) for each in parsed.commands)]
        is_unread = parsed.error is not None and offset > parsed.error.start
        return is_unread or any(start <= offset < end for start, end in spans)

    def parse(self, script: Script) -> Parsed:
        """Parse the code as its author meant it, and add its faults to `script`."""
        parsed, text = _parse(self.text), self.text
        if parsed.error:
            parsed, text = self._refused(parsed, script)
        if not text.isascii() and (strays := [*pasted.in_commands(parsed.commands, text)]):
            script.stray_characters += [
                StrayCharacter(text[offset], self.locate(offset), is_vital)
                for offset, is_vital in strays
            ]
            retyped = _parse(pasted.retyped(text, [offset for offset, _ in strays]))
            parsed = parsed if retyped.error else retyped
        if parsed.error:
            at = self.locate(parsed.error.start)
            script.gaps.append((at, "the script cannot be parsed from this command on"))
        elif end := parsed.unended_document:
            why = f"no line ends the here-document {end.source}, so it takes in all that follows"
            script.gaps.append((self.locate(end.start), why))
        return parsed

    def _refused(self, parsed: Parsed, script: Script) -> tuple[Parsed, str]:
        """Record a syntax error. Go on past any `<placeholder>`, as if it were a variable."""
        text, error = self.text, parsed.error
        assert error is not None
        cause, fix = error.cause, error.fix
        for count in range(_MAX_PLACEHOLDERS):
            if parsed.error is None:
                break
            start = text.rfind("\n", 0, parsed.error.start) + 1
            found = _PLACEHOLDER.search(text[start:].partition("\n")[0])
            if not found:
                break
            if not count:
                cause = f"bash reads the placeholder {found[0][:60]} as a redirection"
                fix = "replace the placeholder with its value"
            first, end = start + found.start(), start + found.end()
            text = text[:first] + "$" + "_" * (end - first - 1) + text[end:]
            parsed = _parse(text)
        if self._is_read_by_bash():
            at = self.locate(error.start)
            script.syntax_errors.append(Unparsable(at, f"not valid shell: {cause}", fix))
        return parsed, text

    def _is_read_by_bash(self) -> bool:
        """Return whether bash gets the very text that was parsed."""
        # A hole or a template's field may expand to text that makes the syntax valid.
        if HOLE.search(self.text) or _TEMPLATE.search(self.text) or _OTHER_SHELL.match(self.text):
            return False
        # Other schedulers have files of their own with these suffixes.
        is_doubtful = (self.path or "").endswith((".sub", ".job", ".zsh"))
        return bool(self.path) and (not is_doubtful or self.text.startswith("#!"))
