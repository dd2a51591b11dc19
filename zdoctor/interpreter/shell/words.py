"""Parses shell words: their quotes, variables, arithmetic and command substitutions."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from functools import cache

from zdoctor.interpreter.shell.syntax import (
    Arithmetic,
    Literal,
    Parameter,
    Part,
    ShellSyntaxError,
    Statement,
    Substitution,
    Word,
)
from zdoctor.parsers.tree import MAX_DEPTH, NotAnalyzed

_WORD_ENDS = " \t\n|&;()<>"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_BRACED_NAME = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|[:@]")
_ESCAPED_UNTIL = {mark: re.compile(rf"(?:[^{mark}\\]|\\.)*{mark}", re.S) for mark in "'`"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CLOSING = {"(": ")", "[": "]"}


@cache
def _plain(ends: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(ends)}\\\\'\"$`]+")


def unescaped(text: str) -> str:
    """Replace the common backslash escapes of `$'...'`, `echo -e` and `printf`."""
    return re.sub(r"\\([ntr\\'\"])", lambda found: _ESCAPES.get(found[1], found[1]), text)


class WordParser(ABC):
    """Reads words from `text[position:end]`."""

    def __init__(self, text: str, position: int, end: int, depth: int) -> None:
        self.text, self.position, self.end, self.depth = text, position, end, depth
        self.has_extended_globs = False

    @abstractmethod
    def _substituted_commands(self, opened_at: int) -> list[Statement]:
        """Parse the commands of `$(...)`, and its closing parenthesis."""

    @abstractmethod
    def _backticked_commands(self, start: int, end: int) -> list[Statement] | None: ...

    def _sees(self, text: str | tuple[str, ...]) -> bool:
        return self.text.startswith(text, self.position, self.end)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position, self.end):
            self.position = found.end()
        return found

    def _descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels")

    def _word_from(self, start: int, parts: list[Part]) -> Word:
        return Word(start, self.text[start : self.position], parts)

    def _word(self, is_pattern: bool = False, is_regex: bool = False) -> Word:
        """Parse a word, which is empty at an operator."""
        start, parts = self.position, self._parts(_WORD_ENDS)
        while True:
            at = self.position
            is_glob = (is_pattern or self.has_extended_globs) and at > start
            if self._sees(("<(", ">(")):
                self.position += 2
                self._substituted_commands(at)
                parts.append(Substitution(at, self.text[at : self.position], True, None))
            elif self._sees("(") and (is_regex or (is_glob and self.text[at - 1] in "?*+@!")):
                self.position += 1
                inner = self._enclosed("(", at).parts
                parts += [Literal(at, "(", False), *inner, Literal(self.position - 1, ")", False)]
            elif is_regex and self._sees("|"):
                self.position += 1
                parts.append(Literal(at, "|", False))
            else:
                return self._word_from(start, parts)
            parts += self._parts(_WORD_ENDS)

    def _parts(self, ends: str, is_quoted: bool = False, has_quotes: bool = True) -> list[Part]:
        """Parse up to one of the characters in `ends`, or to the end of the text."""
        self._descend()
        parts: list[Part] = []
        plain = _plain(ends)
        while (start := self.position) < self.end:
            character = self.text[start]
            if found := self._take(plain):
                parts.append(Literal(start, found[0], is_quoted))
            elif character in ends:
                break
            elif character == "\\":
                self.position = min(start + 2, self.end)
                escaped = self.text[start + 1 : self.position]
                is_kept = is_quoted and escaped not in f"$`\\{ends}"
                if escaped not in ("\n", ""):
                    parts.append(Literal(start, "\\" * is_kept + escaped, True))
            elif character == "$":
                parts += self._dollar(is_quoted, has_quotes)
            elif character == "`":
                self._skip_escaped_until("`", start)
                body = self._backticked_commands(start + 1, self.position - 1)
                parts.append(Substitution(start, self.text[start : self.position], is_quoted, body))
            elif not has_quotes:
                self.position += 1
                parts.append(Literal(start, character, True))
            elif character == '"':
                self.position += 1
                parts += self._parts('"', True, False) or [Literal(start, "", True)]
                self._close('"', start)
            else:
                self.position = self.text.find("'", start + 1, self.end) + 1
                if not self.position:
                    raise never_closed(start, "'", "'")
                # Inside "${...}", single quotes pair up, and yet they stay.
                first, last = start + (not is_quoted), self.position - (not is_quoted)
                parts.append(Literal(first, self.text[first:last], True))
        self.depth -= 1
        return parts

    def _close(self, closing: str, opened_at: int, opening: str = "") -> None:
        if not self._sees(closing):
            raise never_closed(opened_at, opening or closing, closing)
        self.position += 1

    def _skip_escaped_until(self, mark: str, opened_at: int) -> None:
        self.position += 1
        if not self._take(_ESCAPED_UNTIL[mark]):
            raise never_closed(opened_at, mark, mark)

    def _enclosed(self, opening: str, opened_at: int, is_quoted: bool = False) -> Word:
        """Parse up to and including the bracket that matches one which was just read."""
        start, closing, level = self.position, _CLOSING[opening], 1
        parts: list[Part] = []
        while True:
            parts += self._parts(opening + closing, is_quoted)
            if self.position >= self.end:
                raise never_closed(opened_at, opening, closing)
            level += 1 if self._sees(opening) else -1
            word = self._word_from(start, parts)
            self.position += 1
            if not level:
                return word
            parts.append(Literal(self.position - 1, self.text[self.position - 1], is_quoted))

    def _dollar(self, is_quoted: bool, has_quotes: bool) -> list[Part]:
        start = self.position
        self.position += 1
        if found := self._take(_NAME):
            return [Parameter(start, f"${found[0]}", is_quoted, found[0])]
        if has_quotes and self._sees("'"):
            self._skip_escaped_until("'", start)
            return [Literal(start + 2, unescaped(self.text[start + 2 : self.position - 1]), True)]
        if has_quotes and self._sees('"'):
            return []
        if not self._sees(("{", "(", "[")):
            return [Literal(start, "$", is_quoted)]
        opening = self.text[self.position]
        self.position += 1
        if opening == "{":
            return [self._braced(start, is_quoted)]
        if opening == "(" and not self._sees("("):
            body = self._substituted_commands(start)
            return [Substitution(start, self.text[start : self.position], is_quoted, body)]
        inner = self._enclosed(opening, start)
        source = self.text[start : self.position]
        if opening == "(" and not source.endswith("))"):
            return [Substitution(start, source, is_quoted, None)]
        return [Arithmetic(start, source, is_quoted, inner)]

    def _braced(self, start: int, is_quoted: bool) -> Parameter:
        """Parse the rest of `${...}`. bash looks only for its end until it expands it."""
        head = self._take(_BRACED_NAME) if not self._sees(("${", "$(")) else None
        prefix, name = head.groups("") if head else ("", "")
        subscript = replacement = None
        if self._sees("["):
            self.position += 1
            subscript = self._operand("]}")
            self.position += self._sees("]")
        operator = found[0] if (found := self._take(_OPERATOR)) else ""
        # A pattern is not quoted by the quotes around the whole expansion.
        operand = self._operand(
            "/}" if operator.startswith("/") else "}", is_quoted and operator[-1:] in "-=?+"
        )
        if self._sees("/"):
            self.position += 1
            replacement = self._operand("}")
        self._close("}", start, "${")
        name = "" if operand.source and not operator else name
        source = self.text[start : self.position]
        return Parameter(
            start, source, is_quoted, name, prefix, subscript, operator, operand, replacement
        )

    def _operand(self, ends: str, is_quoted: bool = False) -> Word:
        return self._word_from(self.position, self._parts(ends, is_quoted))


def never_closed(start: int, opening: str, closing: str) -> ShellSyntaxError:
    return ShellSyntaxError(start, f"the {opening} here is never closed", f"add its {closing}")
