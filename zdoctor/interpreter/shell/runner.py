"""Interprets simple commands: builtins, functions and programs."""

from __future__ import annotations

import os
import re
from abc import ABC
from collections.abc import Mapping

from zdoctor.interpreter.shell import syntax, utilities
from zdoctor.interpreter.shell.builtins import DECLARATIONS
from zdoctor.interpreter.shell.children import Children, wrapper_length
from zdoctor.interpreter.shell.commands import Command
from zdoctor.interpreter.shell.conditions import SUCCESS, UNKNOWN, Status
from zdoctor.interpreter.shell.sources import Source
from zdoctor.interpreter.shell.state import Jump, Variable
from zdoctor.interpreter.shell.text import Piece, Text, joined, known_text, separated
from zdoctor.model.values import Location
from zdoctor.parsers.files import find, folders_above
from zdoctor.parsers.tree import NotAnalyzed

_JUMPS: dict[str, Jump] = {name: name for name in ("exit", "return", "break", "continue")}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".cfg", "hostfile", "hosts")
# `step && next` only orders two steps if the first is one of these.
_SETUP_STEPS = {"mkdir", "module", "ml", "conda", "micromamba", "mamba", "cp", "rm", "ln", "pip"}
_BROKEN_CONTINUATION = re.compile(r"\\[ \t]+(#.*)?$", re.M)


class Runner(Children, ABC):
    """Interprets simple commands, and records the external ones in `script`."""

    # The latest `exit` or its kin, and the line that the current command fails to continue on.
    _jumped_at: Location | None = None
    _cut_off_at: Location | None = None

    def _simple(self, command: syntax.Simple) -> Status:
        self.empty_reads = []
        given, first = command.words, next(iter(command.words), None)
        if isinstance(first, syntax.Word) and first.source in DECLARATIONS:
            return self.declare(first.source, given[1:])
        plain, cut_off_at = self._before_broken_line([*map(self._as_word, given)])
        words = self.words(plain)
        self._tick(len(words) // 10)
        outer = {each.name: self.state.variables.get(each.name) for each in command.assignments}
        for assignment in command.assignments:
            self.assign(assignment, exports=bool(words))
        if not words:
            if cut_off_at and command.assignments:
                self._record([[Piece("", cut_off_at)]]).cut_off_at = cut_off_at
            has_command = "$(" in self.source.text[command.start : command.end]
            return UNKNOWN if has_command else SUCCESS
        self._cut_off_at = cut_off_at
        status = self._run(words)
        self._restore(outer)
        return status

    def _as_word(self, word: syntax.Word | syntax.Assignment) -> syntax.Word:
        """Return an argument of `eval` or `let` as the word that it is."""
        if isinstance(word, syntax.Word):
            return word
        name = syntax.Literal(word.start, word.name + "+" * word.appends + "=", False)
        if isinstance(word.value, syntax.Word):
            return syntax.Word(word.start, word.name, [name, *word.value.parts])
        space = syntax.Literal(word.start, " ", True)
        items = [part for item in word.value for part in (*item.parts, space)]
        parts = [name, space._replace(text="("), *items, space._replace(text=")")]
        return syntax.Word(word.start, word.name, parts)

    def _before_broken_line(
        self, words: list[syntax.Word]
    ) -> tuple[list[syntax.Word], Location | None]:
        """Drop a backslash that has a space or a comment after it. Also return the next line."""
        for index, word in enumerate(words):
            for count, part in enumerate(word.parts if "\\" in word.source else ()):
                is_escape = isinstance(part, syntax.Literal) and part.text in (" ", "\t")
                if is_escape and _BROKEN_CONTINUATION.match(self.source.text, part.start):
                    at = self.source.locate(part.start)
                    kept = [*words[:index], word._replace(parts=word.parts[:count])]
                    return kept, Location(at.path, at.line + 1)
        return words, None

    def _restore(self, variables: Mapping[str, Variable | None]) -> None:
        for name, variable in variables.items():
            self.state.variables.pop(name, None)
            if variable:
                self.state.variables[name] = variable

    def _run(self, words: list[Text]) -> Status:
        name, at, arguments = known_text(words[0]) or "", words[0][0].at, words[1:]
        if name in self._functions:
            return self._function(name, arguments)
        if name in self.builtins:
            return self.builtins[name](arguments, at)
        if name in _JUMPS:
            self.state.jump, self._jumped_at = _JUMPS[name], at
            code = known_text(arguments[0]) if arguments else None
            return Status(None if code is None else code == "0")
        if name == "eval":
            return self.read(Source(separated(arguments, Piece(" ", at))), "return")
        if name in ("source", ".") and arguments:
            return self._source(arguments)
        if name in utilities.NAMES or name in ("cat", "tee"):
            return self._utility(name, [*map(joined, arguments)], at)
        if (status := self._other_shell(words)) is not None:
            return status
        return self._program(name, words, at)

    def _function(self, name: str, arguments: list[Text]) -> Status:
        body, source = self._functions[name]
        if (name,) in self._running:
            return UNKNOWN
        outer = self.state.arguments, self.state.has_open_arguments
        self._pass(arguments)
        self.frames.append({})
        status = self._call((name,), source, "return", [body])
        self._restore(self.frames.pop())
        self.state.arguments, self.state.has_open_arguments = outer
        return status

    def _utility(self, name: str, words: list[str], at: Location) -> Status:
        given = self.input
        if name in ("cat", "grep", "wc", "head") and words and words[-1].endswith(_CONFIG_SUFFIXES):
            given = self.contents(words.pop(), at) if name != "wc" else None
        if name == "tee":
            for target in (word for word in words if not word.startswith("-")):
                self.write(target, "-a" in words, given)
        if name in ("cat", "tee"):
            self.print(given if name == "tee" or words in ([], ["-"]) else None)
            return SUCCESS
        printed = utilities.output_of(name, words, None if given is None else joined(given))
        self.print(None if printed is None else [Piece(printed, at)])
        return Status(bool(printed)) if name == "grep" and printed is not None else UNKNOWN

    def contents(self, name: str, at: Location) -> Text | None:
        """Return the text of one of the project's configs, from which a script picks values."""
        if os.path.basename(name) in self._written:
            return self._written[os.path.basename(name)]
        path = name.endswith(_CONFIG_SUFFIXES) and find(name, at.path, self.state.working_dir)
        if not path or not os.path.abspath(path).startswith(folders_above(at.path)[-1] + os.sep):
            return None
        try:
            text = self._files.display_text(path)
        except NotAnalyzed:
            return None
        return [Piece(text, at)] if len(text) < 20_000 else None

    def _program(self, name: str, words: list[Text], at: Location) -> Status:
        texts = [*map(joined, words)]
        is_copy = name in ("cp", "mv", "ln") and len(texts) > 2
        is_renamed = is_copy and os.path.basename(texts[-1]) != os.path.basename(texts[-2])
        if is_renamed or (name == "sed" and any(text.startswith("-i") for text in texts)):
            self.write(texts[-1], False, None)
        if name in ("conda", "mamba", "micromamba") and texts[1:2] == ["activate"]:
            self._activate(words[2:] or [[Piece("base", at)]], "", at)
        self._record(words)
        if texts[:3] == ["git", "rev-parse", "--show-toplevel"]:
            self.print([Piece(folders_above(at.path)[-1], at)])
        else:
            self.print(None)
        return SUCCESS if name in _SETUP_STEPS else UNKNOWN

    def _record(self, words: list[Text]) -> Command:
        """Add an external command to `script.commands`, with the variables in effect."""
        self._tick(len(self.state.variables) // 100)
        state = self._inherited(words[: wrapper_length(words)])
        is_certain = not self._unknown_conditions
        command = Command(words, state, self.holes, self._documents, is_certain)
        command.cut_off_at, command.is_in_background = self._cut_off_at, self._in_background > 0
        command.takes_more_arguments = "@" in self.empty_reads
        self.script.commands.append(command)
        return command
