"""Expands shell words: quotes, variables, arithmetic and command substitutions."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable

from zdoctor.interpreter.shell import arithmetic, patterns, syntax
from zdoctor.interpreter.shell.commands import Script
from zdoctor.interpreter.shell.sources import Source
from zdoctor.interpreter.shell.state import State
from zdoctor.interpreter.shell.text import (
    BLANKS,
    HOLE,
    Hole,
    Holes,
    Missing,
    Piece,
    Text,
    bounded,
    joined,
    known_text,
    lines,
    separated,
    split,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import NotAnalyzed

MAX_STEPS = 20_000
# A scheduler or the user sets these, so the default in `${NAME:-1}` is not what a job gets.
_SET_FROM_OUTSIDE = re.compile(
    r"SLURM|PBS_|LSB_|OMPI_|BASH_|.*(WORLD_SIZE|RANK|NODES|ADDR)$|"
    r"(HOME|USER|PATH|HOSTNAME|RANDOM|SECONDS|E?UID|OSTYPE|[?$!-])$"
)
_SUBMIT_FOLDERS = ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR")
# Separates the items of "$@" in a text.
_BREAK = Piece(" ", Location(""))


class Expander(ABC):
    """Expands words against the shell's state."""

    def __init__(self, state: State, source: Source) -> None:
        self.state, self.source, self.holes, self.script = state, source, Holes(), Script()
        self.steps = 0
        # The variables that the current command has read as empty or missing. "@" stands for the
        # arguments that the user may pass.
        self.empty_reads: list[str] = []

    @abstractmethod
    def _output_of(self, body: list[syntax.Statement]) -> Text | None:
        """Interpret commands in a subshell, and return what they print, if that is known."""

    def _tick(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise NotAnalyzed(f"analysing it takes more than {MAX_STEPS:,} steps")

    def words(self, words: Iterable[syntax.Word]) -> list[Text]:
        """Expand words, and apply the shell's word splitting."""
        result: list[Text] = []
        for word in words:
            text = self._pieces(word)
            if len(text) == 1 and not text[0].splits:
                result.append(text)
                continue
            fields: list[Text] = [[]]
            for piece in text:
                fields.append([]) if piece is _BREAK else fields[-1].append(piece)
            separators = self.separators()
            result += (more := [each for field in fields for each in split(field, separators)])
            self._tick(len(more) // 5)
        return result

    def text(self, word: syntax.Word | None) -> Text:
        """Expand a word without splitting it."""
        if word is None:
            return []
        text: Text = []
        for piece in self._pieces(word):
            at = text[-1].at if piece is _BREAK and text else piece.at
            text.append(Piece(piece.text, at))
        return text or [Piece("", self.source.locate(word.start))]

    def pattern(self, word: syntax.Word | None, is_regex: bool = False) -> str:
        """Expand a word as a pattern, in which the quoted parts match only themselves."""
        escape = re.escape if is_regex else patterns.escaped
        texts = ((part, joined(self._part(part))) for part in (word.parts if word else ()))
        return "".join(escape(text) if part.is_quoted else text for part, text in texts)

    def separators(self) -> str:
        given = self.value("IFS") if "IFS" in self.state.variables else None
        return BLANKS if given is None else given

    def value(self, name: str) -> str | None:
        """Return a variable's value, or None if it is unset or not fully known."""
        self.script.read_names.add(name)
        variable = self.state.variables.get(name)
        return known_text(variable.items[0]) if variable and variable.items else None

    def hole(self, source: str, at: Location, missing: Missing | None = None) -> Text:
        """Return a placeholder for the unknown value of the variable or command `source`."""
        under = tuple(known_text(word) or "" for word in self.state.under)
        return self.holes.create(Hole(source, at, under, missing))

    def calculate(self, expression: str, at: Location) -> int | None:
        """Evaluate arithmetic, and assign the variables that it assigns."""
        result = None
        for each in expression.split(","):
            name, formula, is_postfix = arithmetic.assignment(each) or ("", each, False)
            result = new = arithmetic.calculate(formula, self.value)
            if name:
                result = arithmetic.calculate(name, self.value) if is_postfix else new
                text = self.hole(each, at) if new is None else [Piece(str(new), at)]
                self.state.assign(name, [text], at)
        return result

    def has_unknown_length(self, items: list[Text]) -> bool:
        """Return whether an item is nothing but a hole, which may stand for any number of them."""
        return any(HOLE.fullmatch(joined(item)) for item in items)

    def _pieces(self, word: syntax.Word) -> Text:
        if len(word.parts) == 1:
            return self._part(word.parts[0])
        text: Text = []
        for part in word.parts:
            text += self._part(part)
            self._tick(len(text) // 500)
        return bounded(text)

    def _part(self, part: syntax.Part) -> Text:
        at = self.source.locate(part.start)
        if isinstance(part, syntax.Literal):
            return lines(part.text, at)
        text: Text | None
        if isinstance(part, syntax.Parameter):
            if (text := self._parameter(part, at)) is not None:
                return text
        elif isinstance(part, syntax.Arithmetic):
            number = self.calculate(expression := joined(self.text(part.expression)), at)
            missing = [hole.missing for hole in self.holes.within(expression) if hole.missing]
            is_argument = number is None and "argument" in missing
            text = None if number is None else [Piece(str(number), at)]
            text = self.hole(part.source, at, "argument") if is_argument else text
        else:
            text = None if part.body is None else self._output_of(part.body)
            while text and (last := text.pop()):
                if kept := last.text.rstrip("\n"):
                    text.append(last._replace(text=kept))
                    break
            text = [Piece("", at)] if text == [] else text
        return _split_unless(part.is_quoted, self.hole(part.source, at) if text is None else text)

    def _items(self, name: str, at: Location) -> list[Text] | None:
        """Return the items of a variable or a special parameter, or None if it was never set."""
        state = self.state
        if name in "@*#" or (name.isdigit() and int(name[:4]) > len(state.arguments)):
            self.empty_reads += ["@"] * state.has_open_arguments
        if name in ("@", "*"):
            return state.arguments
        if name.isdigit() and int(name[:4]):
            given = state.arguments[int(name[:4]) - 1 :][:1]
            return given or ([self.hole(name, at, "argument")] if state.has_open_arguments else [])
        self.script.read_names.add(name)
        if variable := state.variables.get(name):
            if not self.holes.without_missing("".join(map(joined, variable.items[:2]))):
                self.empty_reads.append(name)
            return variable.items
        special = {
            "#": str(len(state.arguments)),
            "0": os.path.abspath(state.script),
            "BASH_SOURCE": os.path.abspath(at.path),
            "PWD": state.working_dir if state.is_dir_known else None,
            **dict.fromkeys(_SUBMIT_FOLDERS, os.curdir),
        }.get(name)
        if special is not None:
            return [[Piece(special, at)]]
        if name == "PWD" or _SET_FROM_OUTSIDE.match(name):
            return [self.hole(name, at)]
        self.empty_reads.append(name)
        return None

    def _parameter(self, part: syntax.Parameter, at: Location) -> Text | None:
        """Expand `$name` or `${...}`. Return None if the result is unknown."""
        name, index = part.name, part.subscript.source if part.subscript else ""
        is_list = name in ("@", "*") or index in ("@", "*")
        if part.prefix == "!" and not is_list:
            name = known_text((self._items(name, at) or [[]])[0]) or ""
        if not re.fullmatch(r"\w+|[@*#?$!-]", name, re.A):
            return None
        items = self._items(name, at)
        if items is None:
            items = [self.hole(name, at, "variable")]
        if part.subscript and not is_list:
            items = self._item(name, items, part.subscript, at)
        if part.prefix and is_list:
            if self.has_unknown_length(items) and name not in "@*":
                return None
            numbers = [len(items)] if part.prefix == "#" else range(len(items))
            items = [[Piece(str(number), at)] for number in numbers]
        elif part.prefix == "#":
            whole = known_text(items[0]) if items else ""
            return None if whole is None else [Piece(str(len(whole)), at)]
        items = items if is_list else items[:1]
        if part.operator.endswith(("-", "=", "+")):
            if (takes_operand := self._takes_operand(part.operator, items)) is not False:
                return self._operand(part, at) if takes_operand else None
            items = [] if part.operator[-1] == "+" else items
        result = self._operate(part, items, is_list, at)
        if result is None:
            return None
        if "@" in (name, index):
            return _split_unless(part.is_quoted, separated(result, _BREAK))
        separator = self.separators()[:1] if part.is_quoted and is_list else " "
        text = separated(result, Piece(separator, at)) or [Piece("", at)]
        return _split_unless(part.is_quoted, text)

    def _item(self, name: str, items: list[Text], index: syntax.Word, at: Location) -> list[Text]:
        key = joined(self.text(index))
        if entry := self.state.variables.get(f"{name}[{key}]"):
            return entry.items
        number = arithmetic.calculate(key, self.value)
        if number is not None and -len(items) <= number < len(items):
            return [items[number]]
        if self.has_unknown_length(items):
            # The hole still says where the items come from.
            return items[-1:]
        return [] if number is not None else [self.hole(f"{name}[{index.source}]", at)]

    def _operate(
        self, part: syntax.Parameter, items: list[Text], is_list: bool, at: Location
    ) -> list[Text] | None:
        op = part.operator
        if not op or op[-1] in "-=+?":
            return items
        if op == ":":
            return self._sliced(part, items, is_list, at)
        pattern, results = self.pattern(part.operand), []
        for item in items:
            text, edited = joined(item), None
            if op[0] in "#%":
                edited = patterns.remove(text, op, pattern)
            elif op[0] == "/":
                edited = patterns.replace(text, op, pattern, joined(self.text(part.replacement)))
            elif op in ("^^", ",,") and not pattern:
                edited = text.upper() if op == "^^" else text.lower()
            if edited is None:
                return None if self.holes.without_missing(text) else items
            results.append([Piece(edited, item[0].at if item else at)])
        return results

    def _takes_operand(self, operator: str, items: list[Text]) -> bool | None:
        """Return whether `:-`, `:=` or `:+` gives its operand. A missing input counts as unset."""
        whole = "".join(map(joined, items))
        supplied = self.holes.without_missing(whole)
        is_unset = not items or (not supplied and (operator[0] == ":" or bool(whole)))
        if operator[-1] != "+":
            return is_unset
        return None if supplied and not HOLE.sub("", supplied) else not is_unset

    def _operand(self, part: syntax.Parameter, at: Location) -> Text:
        assert part.operand is not None
        if part.operator[-1] == "=":
            self.state.assign(part.name, [text := self.text(part.operand)], at)
            return _split_unless(part.is_quoted, text)
        text = [
            piece
            for each in part.operand.parts
            for piece in _split_unless(
                each.is_quoted or not isinstance(each, syntax.Literal), self._part(each)
            )
        ]
        return text or [Piece("", at)] * part.is_quoted

    def _sliced(
        self, part: syntax.Parameter, items: list[Text], is_list: bool, at: Location
    ) -> list[Text] | None:
        bounds = joined(self.text(part.operand)).split(":")
        start, *length = (arithmetic.calculate(each or "0", self.value) for each in bounds)
        if start is None or None in length:
            return None
        size = length[0] if length else None
        if part.name in ("@", "*"):
            return [[Piece(self.state.script, at)], *items][start:][:size]
        if is_list:
            return items if self.has_unknown_length(items) else items[start:][:size]
        whole = known_text(items[0]) if items else ""
        return None if whole is None else [[Piece(whole[start:][:size], at)]]


def _split_unless(is_quoted: bool, text: Text) -> Text:
    """Mark the result of an expansion for word splitting, unless it is quoted."""
    return text if is_quoted else [p if p is _BREAK else Piece(p.text, p.at, True) for p in text]
