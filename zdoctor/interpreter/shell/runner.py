"""Interprets simple commands: assignments, builtins, functions, other scripts and programs."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise

import tree_sitter
import tree_sitter_bash

from zdoctor.interpreter.shell.commands import Command, Script
from zdoctor.interpreter.shell.expansion import Expander, State, Syntax, source_of
from zdoctor.interpreter.shell.text import Holes, Piece, Text, joined, known_text
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files, find
from zdoctor.parsers.tree import Entry, Node, NotAnalyzed, Scalar

MAX_STEPS = 20_000
_ALL_EXPORT = re.compile(r" ([-+])(?:[b-z]*a[a-z]*\b|o allexport)")
_SHELLS = ("bash", "sh", "zsh")
_WRAPPER_COMMANDS = {"srun", "mpirun", "nohup", "time", "exec", "env", "singularity", "apptainer"}
Locator = Callable[[Syntax], Location]


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


class Runner(Expander, ABC):
    """Interprets simple commands, and records the external ones in `script`."""

    def __init__(self, files: Files, state: State) -> None:
        self.script, self._files = Script([], {}, []), files
        super().__init__(state, Holes(), lambda _: Location(""))
        self._functions: dict[str, tuple[Syntax, Locator]] = {}
        self._steps = self._nesting = self._unknown_conditions = 0
        self._calls: list[tuple[str, int]] = []
        self._parse = cache(lambda text: _parser().parse(text.encode()).root_node)
        self._sourced_unread_file = self._exports_all = False

    def read_file(self, path: str) -> None:
        """Interpret a script file in the current shell."""

        def locate(syntax: Syntax) -> Location:
            return Location(path, syntax.start_point[0] + 1, syntax.start_point[1] + 1)

        self._call(self._parse(self._files.display_text(path)), locate)

    def _read_text(self, text: Text) -> None:
        """Interpret expanded text as shell code, as `eval` and `bash -c` do."""
        self._tick(len(text))
        starts = [0, *accumulate(len(piece.text.encode()) for piece in text)]

        def locate(syntax: Syntax) -> Location:
            index = min(bisect_right(starts, syntax.start_byte), len(text)) - 1
            at = text[index].at
            return at._replace(column=at.column + syntax.start_byte - starts[index])

        self._call(self._parse(joined(text)), locate)

    def _tick(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise NotAnalyzed(f"analysing it takes more than {MAX_STEPS:,} steps")

    def _call(self, body: Syntax, locate: Locator) -> None:
        """Interpret a script or a function body. Recursive calls are skipped."""
        start = locate(body).path, body.id
        if start not in self._calls:
            outer, self.at = self.at, locate
            self._calls.append(start)
            self._walk(body)
            self._calls.pop()
            self.at = outer

    @abstractmethod
    def _walk(self, *statements: Syntax) -> None: ...

    def _words(self, parts: Iterable[Syntax]) -> list[Text]:
        words: list[Text] = []
        for part in parts:
            words += (more := self.words(part))
            self._tick(len(more) // 5)
        return words

    def _assign(self, syntax: Syntax) -> str:
        """Interpret a variable assignment, and return the variable's name."""
        name, value = source_of(syntax.children[0]), syntax.child_by_field_name("value")
        at, before = self.at(syntax), self.state.variables.get(name, [])
        appends = source_of(syntax.children[1]) == "+="
        if value and value.type == "array":
            parts = (part for part in value.named_children if part.type != "comment")
            items = (before if appends else []) + self._words(parts)
        else:
            text = self.text(value) if value else [Piece("", at)]
            items = [before[0] + text if appends and before else text]
        self._tick(len(items))
        if "[" in name:
            name, items = name.partition("[")[0], [self.hole(name, at)]
        self.state.variables[name], self.state.set_at[name] = items, at
        if self._exports_all:
            self.state.exported.add(name)
        return name

    def _command(self, syntax: Syntax, trailing_words: Sequence[Syntax] = ()) -> None:
        children = [*syntax.named_children, *trailing_words]
        skipped_types = ("variable_assignment", "redirect", "comment")
        parts = [c.children[0] if c.type == "command_name" else c for c in children]
        words = self._words(part for part in parts if not part.type.endswith(skipped_types))
        assignments = [child for child in children if child.type == "variable_assignment"]
        self._tick(len(words) // 10)
        outer = self.state
        if assignments:
            self.state = outer.copy()
            self.state.exported.update(map(self._assign, assignments))
        if words:
            self._run(words)
        self.state = outer

    def _run(self, words: list[Text]) -> None:
        state, at = self.state, words[0][0].at
        texts = [known_text(word) or "" for word in words]
        if texts[0] == "cd" and len(words) > 1:
            state.working_dir = os.path.join(state.working_dir, texts[1])
        elif texts[0] == "set" and (found := _ALL_EXPORT.search(" ".join(texts))):
            self._exports_all = found[1] == "-"
        elif texts[0] == "shift":
            state.variables["@"] = state.variables.get("@", [])[2 if texts[1:] == ["2"] else 1 :]
        elif texts[0] in self._functions:
            outer, state.variables["@"] = state.variables.get("@", []), words[1:]
            self._call(*self._functions[texts[0]])
            self.state.variables["@"] = outer
        elif texts[0] == "eval" and len(words) > 1:
            self._read_text([piece for word in words[1:] for piece in (*word, Piece(" ", at))])
        elif texts[0] in ("source", ".") and len(words) > 1:
            self._source(texts[1], at)
        elif texts[0] == "sed" and any(text.startswith("-i") for text in texts):
            self.script.writes[os.path.basename(texts[-1])] = None
        elif not self._run_shell(words, texts):
            self._record(words)

    def _source(self, name: str, at: Location) -> None:
        if name.endswith("parse_options.sh"):
            # In Kaldi and ESPnet recipes, this script sets a variable for each `--name value`
            # argument.
            for flag, value in pairwise(self.state.variables.get("@", [])):
                if joined(flag).startswith("--"):
                    key = joined(flag)[2:].replace("-", "_")
                    self.state.variables[key], self.state.set_at[key] = [value], flag[0].at
            self.state.variables["@"] = []
        elif path := self._find(name, at):
            self.read_file(path)
        elif not name.endswith("activate"):
            self._sourced_unread_file = True

    def _run_shell(self, words: list[Text], texts: list[str]) -> bool:
        """Interpret `bash -c TEXT` or another script, possibly under a wrapper such as `srun`.

        Return False if the command is neither of those, or if the script cannot be read.
        """
        names = [os.path.basename(text) for text in texts]
        for index, name in enumerate(names if names[0] in _WRAPPER_COMMANDS else names[:1]):
            flags = 0
            while name in _SHELLS and "".join(texts[index + 1 + flags :][:1]).startswith("-"):
                flags += 1
            rest = index + (name in _SHELLS) + flags
            is_inline = flags > 0 and texts[rest - 1].endswith("c")
            if rest >= len(words) or not (name in _SHELLS or name.endswith(".sh")):
                continue
            path = None if is_inline else self._find(texts[rest], words[rest][0].at)
            if not (is_inline or path):
                return False
            outer, self.state = self.state, self.state.copy()
            self.state.under = outer.under + words[:index]
            for local in outer.set_at.keys() - outer.exported:
                self.state.variables.pop(local, None)
            self.state.variables["@"] = words[rest + 1 + is_inline :]
            self.read_file(path) if path else self._read_text(words[rest])
            self.state = outer
            return True
        return False

    def _find(self, name: str, at: Location) -> str | None:
        """Return the path of a readable script and add it to `script.others`, or return None."""
        self._tick(20)
        path = find(name, at.path, self.state.working_dir) if name else None
        try:
            if path:
                self._files.read_bytes(path)
                self.script.others.append(path)
        except NotAnalyzed:
            return None
        return path

    def _record(self, words: list[Text]) -> None:
        """Add an external command to `script.commands`, with the variables in effect."""
        state = self.state
        self._tick(len(state.set_at) // 20)
        exported: dict[str, Entry] = {}
        local: dict[str, Entry] = {}
        for name, at in state.set_at.items():
            for text in state.variables.get(name, [])[:1]:
                entry = Entry(at, self.holes.node(joined(text), text[0].at if text else at))
                (exported if name in state.exported else local)[name] = entry
        nodes = [node for word in (*state.under, *words) for node in self._nodes(word)]
        self.script.commands.append(
            Command(
                nodes,
                exported,
                local,
                state.working_dir,
                not self._unknown_conditions,
                self._sourced_unread_file,
            )
        )

    def _nodes(self, word: Text) -> Iterator[Node]:
        """Yield a word as a node. `--flag=$UNKNOWN` yields two, so that the flag stays known."""
        text, at = joined(word), word[0].at
        if known_text(word) is None and (flag := re.match(r"(--[A-Za-z][A-Za-z_.+-]*)=", text)):
            yield Scalar(flag[1], at)
            text = text[flag.end() :]
        yield self.holes.node(text, at)
