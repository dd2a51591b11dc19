"""The commands of a shell script, with variables expanded where their values are certain."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter
import tree_sitter_bash

from zdoctor.model.values import Location
from zdoctor.syntax.tree import MAX_DEPTH, Entry, Node, Opaque, Refused, Scalar, text_of

_Syntax = tree_sitter.Node
_CONDITIONAL = {
    "if_statement",
    "elif_clause",
    "else_clause",
    "case_item",
    "for_statement",
    "c_style_for_statement",
    "while_statement",
    "function_definition",
    "subshell",
}
_EXPANSION = re.compile(r"\$\{?(\w+|[@*])(?::?[-=]([^$`{}]*))?\}?")
# A scheduler or launcher sets these, so the default in `${NAME:-1}` is not what a job gets.
_SET_FROM_OUTSIDE = re.compile(r"SLURM_|PBS_|LSB_|OMPI_|.*(WORLD_SIZE|RANK|NODES)$")
_MAX_VALUE_CHARACTERS = 100_000


class Command(NamedTuple):
    words: list[Node]
    environment: dict[str, Entry]
    working_dir: str


class Script(NamedTuple):
    commands: list[Command]
    # The names of files that the script writes by redirection.
    writes: list[str]


def parse_shell(text: str, path: str) -> Script:
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    reader = _Reader(path)
    reader.walk(parser.parse(text.encode()).root_node, 0)
    return reader.script


class _Reader:
    def __init__(self, path: str) -> None:
        self.script = Script([], [])
        self._path = path
        self._variables: dict[str, Entry] = {}
        self._exported: set[str] = set()
        self._working_dir = os.curdir

    def walk(self, syntax: _Syntax, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Refused(f"it nests deeper than {MAX_DEPTH} levels")
        if syntax.type == "variable_assignment":
            self._variables.update([self._assignment(syntax)])
        elif syntax.type == "command":
            self._command(syntax)
        elif syntax.type == "unset_command":
            for child in syntax.named_children:
                self._variables.pop(_text(child), None)
                self._exported.discard(_text(child))
        elif syntax.type == "file_redirect" and ">" in _text(syntax):
            self.script.writes.append(text_of(self._value(syntax.children[-1])) or "")
        else:
            self._walk_children(syntax, depth)

    def _walk_children(self, syntax: _Syntax, depth: int) -> None:
        if syntax.type == "declaration_command" and _text(syntax).startswith("export"):
            self._exported.update(_text(child).split("=")[0] for child in syntax.named_children)
        if syntax.type == "for_statement" and (name := syntax.child_by_field_name("variable")):
            self._variables[_text(name)] = Entry(self._at(name), Opaque(self._at(name)))
        for index, child in enumerate(syntax.named_children):
            # In `a && b`, b may not run.
            if child.type in _CONDITIONAL or (syntax.type == "list" and index):
                before = dict(self._variables)
                self.walk(child, depth + 1)
                for key, entry in self._variables.items():
                    if before.get(key) is not entry:
                        self._variables[key] = Entry(entry.at, Opaque(entry.at))
            else:
                self.walk(child, depth + 1)

    def _assignment(self, syntax: _Syntax) -> tuple[str, Entry]:
        at, value = self._at(syntax), syntax.child_by_field_name("value")
        name = _text(syntax.children[0])
        if _text(syntax.children[1]) == "+=":
            return name, Entry(at, Opaque(at))
        return name, Entry(at, self._value(value) if value else Scalar("", at))

    def _command(self, syntax: _Syntax) -> None:
        environment = {key: self._variables[key] for key in self._exported & set(self._variables)}
        words: list[Node] = []
        for child in syntax.named_children:
            if child.type == "variable_assignment":
                environment.update([self._assignment(child)])
            elif not child.type.endswith("redirect"):
                words += self._words(child.children[0] if child.type == "command_name" else child)
        if len(words) == 2 and text_of(words[0]) == "cd" and (folder := text_of(words[1])):
            self._working_dir = os.path.join(self._working_dir, folder)
        self.script.commands.append(Command(words, environment, self._working_dir))

    def _words(self, syntax: _Syntax) -> Iterator[Node]:
        # The script is checked as it runs with no arguments of its own.
        if _text(syntax).strip('"') in ("$@", "$*", "${@}"):
            return
        value = self._value(syntax)
        text = text_of(value)
        if text is not None and syntax.type in ("simple_expansion", "expansion"):
            yield from (Scalar(word, value.at) for word in text.split())
        elif text is None and (flag := re.match(r"(--[\w.+-]+)=", _text(syntax))):
            yield from (Scalar(flag[1], value.at), value)
        else:
            yield value

    def _value(self, syntax: _Syntax) -> Node:
        text, at = self._expand(syntax), self._at(syntax)
        return Opaque(at) if text is None or len(text) > _MAX_VALUE_CHARACTERS else Scalar(text, at)

    def _expand(self, syntax: _Syntax) -> str | None:
        text = _text(syntax)
        if syntax.type in ("word", "number") and not syntax.named_children:
            return re.sub(r"\\(.)", r"\1", text)
        if syntax.type == "raw_string":
            return text[1:-1]
        if syntax.type == "string":
            return self._join(syntax, 1)
        if syntax.type == "concatenation":
            return self._join(syntax, 0)
        if syntax.type in ("simple_expansion", "expansion"):
            found = _EXPANSION.search(text)
            if found and found.end() == len(text) and not text[: found.start()].strip():
                value = self._variable(found[1], found[2])
                return None if value is None else text[: found.start()] + value
        return None

    def _join(self, syntax: _Syntax, quotes: int) -> str | None:
        source, start = syntax.text or b"", syntax.start_byte
        joined, cursor = "", quotes
        for child in syntax.named_children:
            if child.type != "string_content":
                if (part := self._expand(child)) is None:
                    return None
                joined += _unescaped(source[cursor : child.start_byte - start]) + part
                cursor = child.end_byte - start
            if len(joined) > _MAX_VALUE_CHARACTERS:
                return None
        return joined + _unescaped(source[cursor : len(source) - quotes])

    def _variable(self, name: str, default: str | None) -> str | None:
        if name in self._variables:
            value = text_of(self._variables[name].node)
            return default if value == "" and default else value
        if default is None or _SET_FROM_OUTSIDE.match(name):
            return None
        return default.strip("\"'")

    def _at(self, syntax: _Syntax) -> Location:
        return Location(self._path, syntax.start_point[0] + 1, syntax.start_point[1] + 1)


def _text(syntax: _Syntax) -> str:
    return (syntax.text or b"").decode(errors="replace")


def _unescaped(quoted: bytes) -> str:
    return re.sub(r'\\(["\\$])', r"\1", quoted.decode(errors="replace").replace("\\\n", ""))
