"""Expands shell words: quotes, variables, arithmetic and command substitutions."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator

import tree_sitter

from zdoctor.interpreter.shell.arithmetic import calculate
from zdoctor.interpreter.shell.text import (
    Hole,
    Holes,
    Piece,
    Text,
    bounded,
    known_text,
    lines,
    split,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MAX_DEPTH, NotAnalyzed

Syntax = tree_sitter.Node
_VARIABLE = re.compile(r"\$\{?(\w+|[@*#])(?:\[(\d{1,4}|[@*])\])?(?:(:?[-=?]).*)?\}?", re.DOTALL)
_SCRIPT_DIRECTORY = re.compile(r"dirname[^;&|]*?(\$\{?0|BASH_SOURCE)[^/]*?((?:/\.\.)*)[^/]*$")
_ARITHMETIC = re.compile(r"(?:\$\(\(|\$\[|\$\(expr |`expr )(.*?)(?:\)\)|\]|\)|`)", re.DOTALL)
# A scheduler or the user sets these, so the default in `${NAME:-1}` is not what a job gets.
_SET_FROM_OUTSIDE = re.compile(r"SLURM_|PBS_|LSB_|OMPI_|.*(WORLD_SIZE|RANK|NODES|ADDR)$")


class State:
    """The variables and working directory of one shell."""

    def __init__(self, variables: dict[str, list[Text]]) -> None:
        # Every variable is stored as an array, so an ordinary one has a single item. "@" holds the
        # positional arguments.
        self.variables = variables
        self.set_at: dict[str, Location] = {}
        self.exported: set[str] = set()
        self.working_dir = os.curdir
        # The wrapper command that started this shell, such as `srun --ntasks 2`.
        self.under: list[Text] = []

    def copy(self) -> State:
        other = State(dict(self.variables))
        other.set_at, other.exported = dict(self.set_at), set(self.exported)
        other.working_dir, other.under = self.working_dir, self.under
        return other


def source_of(syntax: Syntax) -> str:
    return (syntax.text or b"").decode(errors="replace")


class Expander:
    """Expands words against the shell's state. `at` maps a syntax node to its location."""

    def __init__(self, state: State, holes: Holes, locate: Callable[[Syntax], Location]) -> None:
        self.state, self.holes, self.at = state, holes, locate
        self._depth = 0

    def words(self, syntax: Syntax) -> list[Text]:
        """Expand one word of syntax, and apply the shell's word splitting."""
        found = _VARIABLE.fullmatch(source_of(syntax).strip().strip('"'))
        if found and "@" in found.groups() and found[1] in self.state.variables:
            items = self.state.variables[found[1]]
            if syntax.type == "string":
                return items
            return [word for item in items for word in split(_splittable(item))]
        return split(self.text(syntax, quoted=False))

    def text(self, syntax: Syntax, quoted: bool = True) -> Text:
        """Expand one word of syntax without splitting it."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise NotAnalyzed(f"it nests deeper than {MAX_DEPTH} levels")
        try:
            return bounded(self._expand(syntax, quoted))
        finally:
            self._depth -= 1

    def value(self, name: str) -> str | None:
        """Return a variable's value, or None if it is unset or not fully known."""
        items = self.state.variables.get(name)
        return known_text(items[0]) if items else None

    def hole(self, source: str, at: Location) -> Text:
        """Return a placeholder for the unknown value of the variable or command `source`."""
        under = tuple(known_text(word) or "" for word in self.state.under)
        return self.holes.create(Hole(source, at, under))

    def _expand(self, syntax: Syntax, quoted: bool) -> Text:
        source, at = source_of(syntax), self.at(syntax)
        if syntax.type in ("raw_string", "ansi_c_string"):
            return lines(source.lstrip("$")[1:-1], at)
        if syntax.type in ("string", "heredoc_body"):
            return list(self._join(syntax, int(syntax.type == "string"), True))
        if syntax.type in ("concatenation", "command_name"):
            return list(self._join(syntax, 0, quoted))
        if syntax.type in ("simple_expansion", "expansion"):
            text = self._variable(syntax, source.strip(), at)
        elif syntax.type in ("command_substitution", "arithmetic_expansion"):
            text = self._substitution(source.strip(), at)
        elif syntax.named_children:
            return self.hole(source, at)
        else:
            return [Piece(re.sub(r"\\(.)", r"\1", source.strip()), at)]
        # Inside a string, the grammar counts the spaces before an expansion as part of that
        # expansion.
        spaces = source[: len(source) - len(source.lstrip())]
        text = [Piece(spaces, at), *text] if spaces and quoted else text
        return text if quoted else _splittable(text)

    def _join(self, syntax: Syntax, quotes: int, quoted: bool) -> Iterator[Piece]:
        """Expand the parts of a string or concatenation, without `quotes` bytes at each end."""
        source, start, at = syntax.text or b"", syntax.start_byte, self.at(syntax)

        def literal(begin: int, end: int) -> Text:
            line = at.line + source.count(b"\n", 0, begin)
            column = begin - source.rfind(b"\n", 0, begin) + (at.column - 1) * (line == at.line)
            pieces = lines(
                source[begin:end].decode(errors="replace"), Location(at.path, line, column)
            )
            return [p._replace(text=re.sub(r'\\\n|\\(["\\$`])', r"\1", p.text)) for p in pieces]

        cursor = quotes
        for child in syntax.named_children:
            if not child.type.endswith("_content"):
                if cursor < child.start_byte - start:
                    yield from literal(cursor, child.start_byte - start)
                yield from self.text(child, quoted)
                cursor = child.end_byte - start
        if cursor < len(source) - quotes or cursor == quotes:
            yield from literal(cursor, len(source) - quotes)

    def _variable(self, syntax: Syntax, source: str, at: Location) -> Text:
        """Expand `$NAME`, `${NAME[i]}` or `${NAME:-default}`. Other forms become holes."""
        if not (found := _VARIABLE.fullmatch(source)):
            return self.hole(source, at)
        name, index, op = found.groups()
        arguments = self.state.variables.get("@", [])
        if name in ("#", "PWD"):
            folder = self.state.working_dir
            return [Piece(str(len(arguments)) if name == "#" else folder, at)]
        if name.isdigit():
            items = arguments[int(name[:4]) - 1 :][:1] if name != "0" else [[Piece(at.path, at)]]
        else:
            items = self.state.variables.get(name, [])
        if index in ("@", "*") or name in "@*":
            return [piece for item in items for piece in (*item, Piece(" ", at))][:-1]
        items = items[int(index or 0) :]
        has_default = op is not None and op[-1] != "?"
        if items and not (has_default and op[0] == ":" and known_text(items[0]) == ""):
            return items[0]
        if not has_default or (not items and _SET_FROM_OUTSIDE.match(name)):
            return self.hole(name, at)
        default = [p for child in syntax.named_children[1:] for p in self.text(child)]
        if not re.search(r"[$`'\"\\]", written := source[found.end(3) : -1]):
            default = [Piece(written, at)]
        if op[-1] == "=":
            self.state.variables[name], self.state.set_at[name] = [default], at
        return default or [Piece("", at)]

    def _substitution(self, source: str, at: Location) -> Text:
        """Expand arithmetic, `$(pwd)` or `$(dirname $0)`. Other commands become holes."""
        if (found := _ARITHMETIC.fullmatch(source)) and (
            n := calculate(found[1], self.value)
        ) is not None:
            return [Piece(str(n), at)]
        if source in ("$(pwd)", "`pwd`"):
            return [Piece(self.state.working_dir, at)]
        if len(source) < 200 and (found := _SCRIPT_DIRECTORY.search(source)):
            up = found[2] + "/.." * (source.count("dirname") - 1)
            return [Piece(os.path.dirname(os.path.abspath(at.path)) + up, at)]
        return self.hole(source, at)


def _splittable(text: Text) -> Text:
    return [piece._replace(splits=True) for piece in text]
