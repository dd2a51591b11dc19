"""Interprets assignments, and the builtins that change the shell's own state."""

from __future__ import annotations

import os
import re
from abc import ABC
from collections.abc import Callable, Sequence
from itertools import pairwise

from zdoctor.interpreter.shell import syntax
from zdoctor.interpreter.shell.conditions import (
    CERTAIN,
    DEFAULT,
    FAILURE,
    GUESS,
    SUCCESS,
    UNKNOWN,
    Status,
    evaluate_test,
)
from zdoctor.interpreter.shell.expansion import Expander
from zdoctor.interpreter.shell.sources import Source
from zdoctor.interpreter.shell.state import State, Variable
from zdoctor.interpreter.shell.text import (
    HOLE,
    Piece,
    Text,
    bounded,
    joined,
    known_text,
    separated,
    split,
    splittable,
)
from zdoctor.interpreter.shell.words import unescaped
from zdoctor.model.values import Location
from zdoctor.parsers.files import find, folders_above

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
# In an output, this piece stands for what an unknown program prints.
UNKNOWN_OUTPUT = Piece("", Location(""))


class Builtins(Expander, ABC):
    """Each builtin takes its arguments and its location, and returns its status."""

    def __init__(self, state: State, source: Source) -> None:
        super().__init__(state, source)
        # The standard input if it is known, and the standard output if it is being captured.
        self.input: Text | None = None
        self.output: Text | None = None
        # For each running function, the outer values of its local variables.
        self.frames: list[dict[str, Variable | None]] = []
        self.builtins: dict[str, Callable[[list[Text], Location], Status]] = {
            ":": lambda *_: SUCCESS,
            "true": lambda *_: SUCCESS,
            "false": lambda *_: FAILURE,
            "[": lambda words, at: self.test([*map(joined, words[:-1])], at),
            "test": lambda words, at: self.test([*map(joined, words)], at),
            "cd": self._cd,
            "pushd": self._cd,
            "popd": lambda _, at: self._cd([[Piece("-", at)]], at),
            "pwd": lambda _, at: self._realpath([[Piece(os.curdir, at)]], at),
            "realpath": self._realpath,
            "readlink": self._realpath,
            "echo": self._echo,
            "getopts": self._getopts,
            "let": self._let,
            "mapfile": self._mapfile,
            "readarray": self._mapfile,
            "read": self._read,
            "set": self._set,
            "shift": self._shift,
            "unset": self._unset,
        }

    def print(self, text: Text | None) -> None:
        if self.output is not None:
            self.output += [UNKNOWN_OUTPUT] if text is None else text
            bounded(self.output)

    def list_items(self, words: Sequence[syntax.Word]) -> list[Text]:
        """Expand the words of an array or a `for` loop, with `{1..4}` and `{a,b}`."""
        items: list[Text] = []
        for word in words:
            at = self.source.locate(word.start)
            found = re.fullmatch(
                r"([\w./-]*)\{(?:(\d+)\.\.(\d+)|([\w.-]*,[\w.,-]*))\}([\w./-]*)", word.source
            )
            if found and found[4]:
                items += [[Piece(found[1] + each + found[5], at)] for each in found[4].split(",")]
            elif found and re.fullmatch(r"(0|[1-9]\d{0,2})", found[2]) and len(found[3]) < 4:
                numbers = range(int(found[2]), int(found[3]) + 1)
                items += [[Piece(f"{found[1]}{number}{found[5]}", at)] for number in numbers]
            elif any(
                isinstance(p, syntax.Literal) and not p.is_quoted and re.search(r"[*?{]", p.text)
                for p in word.parts
            ):
                items.append(self.hole(word.source, at))
            else:
                items += self.words([word])
        return items

    def assign(self, assignment: syntax.Assignment, exports: bool = False) -> None:
        name, value, at = assignment.name, assignment.value, self.source.locate(assignment.start)
        before = self.state.variables.get(name, Variable([], at)).items
        if not isinstance(value, syntax.Word):
            items = before * assignment.appends + self._array(name, value, at)
        elif assignment.subscript:
            items = self._with_item(
                name, before, joined(self.text(assignment.subscript)), value, at
            )
        elif assignment.appends and before:
            items = [bounded(before[0] + self.text(value)), *before[1:]]
        else:
            items = [self.text(value)]
        self._tick(len(items) // 2)
        self.state.assign(name, items, at, exports)

    def _array(self, name: str, words: list[syntax.Word], at: Location) -> list[Text]:
        if not (words and re.match(r"\[.*\]=", words[0].source)):
            return self.list_items(words)
        for word in words:
            key, _, value = joined(self.text(word)).partition("]=")
            where = self.source.locate(word.start)
            self.state.variables[f"{name}{key}]"] = Variable([[Piece(value, where)]], None)
        return [self.hole(name, at)]

    def _with_item(
        self, name: str, items: list[Text], key: str, value: syntax.Word, at: Location
    ) -> list[Text]:
        """Set one item. Those of an associative array are variables of their own."""
        if re.fullmatch(r"[0-9]{1,4}", key) and int(key) <= len(items):
            return [*items[: int(key)], self.text(value), *items[int(key) + 1 :]]
        self.state.variables[f"{name}[{key}]"] = Variable([self.text(value)], None)
        return [self.hole(name, at)]

    def declare(self, builtin: str, words: Sequence[syntax.Word | syntax.Assignment]) -> Status:
        """Interpret `export`, `local` and their kin."""
        flags = "".join(
            w.source for w in words if isinstance(w, syntax.Word) and w.source[0] == "-"
        )
        exports = "x" in flags or (builtin == "export" and not set(flags) & set("nf"))
        is_local = bool(self.frames) and builtin in DECLARATIONS[1:4] and "g" not in flags
        variables = self.state.variables
        for word in words:
            if isinstance(word, syntax.Assignment):
                if is_local:
                    self.frames[-1].setdefault(word.name, variables.get(word.name))
                self.assign(word, exports)
                continue
            for text in self.words([word]):
                (name, has_value, value), at = joined(text).partition("="), text[0].at
                if HOLE.search(name):
                    self.state.after_unread_source |= exports
                elif name.isidentifier():
                    before = variables.get(name)
                    if is_local:
                        self.frames[-1].setdefault(name, before)
                    if has_value or is_local or (before is None and set(flags) & set("aA")):
                        self.state.assign(name, [[Piece(value, at)]] * len(has_value), at, exports)
                    elif exports:
                        before = before or Variable([self.hole(name, at, "variable")], at)
                        variables[name] = before._replace(is_exported=True)
        return SUCCESS

    def test(self, words: list[str], at: Location, has_patterns: bool = False) -> Status:
        """Evaluate a test. If it reads a missing input, say what it gives without that input."""
        files = []

        def exists(path: str) -> bool | None:
            # Only the project's own files are sure to be where the job runs.
            is_own = not os.path.isabs(path) or path.startswith(folders_above(at.path)[-1] + os.sep)
            files.append(path)
            return True if is_own and find(path, at.path, self.state.working_dir) else None

        empty = tuple(self.empty_reads)
        if (answer := evaluate_test(words, exists, has_patterns)) is not None:
            return Status(answer, DEFAULT if empty or files else CERTAIN, empty)
        bare = [*map(self.holes.without_missing, words)]
        if bare == words or (answer := evaluate_test(bare, exists, has_patterns)) is None:
            return UNKNOWN
        missing = {hole.missing for hole in self.holes.within(" ".join(words))}
        operands = bare[bare[0] == "!" :]
        tests_emptiness = len(operands) < 3 or operands[0] == operands[-1]
        return Status(
            answer, DEFAULT if tests_emptiness and missing == {"argument"} else GUESS, empty
        )

    def _cd(self, words: list[Text], at: Location) -> Status:
        state = self.state
        target = next((joined(w) for w in reversed(words) if joined(w) not in ("--", "-P")), "~")
        target = self.value("OLDPWD") or "~" if target == "-" else target
        before = [Piece(state.working_dir, at)] if state.is_dir_known else self.hole("PWD", at)
        state.variables["OLDPWD"] = Variable([before], None)
        # The folder that the script starts in is not known, so its own and those above are tried.
        starts = [state.working_dir, *folders_above(state.script)]
        if state.working_dir != os.curdir or os.path.isabs(target):
            del starts[1:]
        folders = (os.path.normpath(os.path.join(start, target)) for start in starts)
        found = next(filter(os.path.isdir, folders), None)
        state.is_dir_known = found is not None and (
            state.is_dir_known or os.path.isabs(target) or target == os.curdir
        )
        state.working_dir = found or state.working_dir
        return SUCCESS

    def _realpath(self, words: list[Text], at: Location) -> Status:
        path = joined(words[-1]) if words else ""
        is_known = path and not HOLE.search(path) and (self.state.is_dir_known or path[0] == os.sep)
        whole = os.path.normpath(os.path.join(self.state.working_dir, path))
        self.print([Piece(f"{whole}\n", at)] if is_known else None)
        return SUCCESS

    def _echo(self, words: list[Text], at: Location) -> Status:
        if self.output is not None:
            flags = joined(words[0]) if words and re.fullmatch("-[ne]+", joined(words[0])) else ""
            text = separated(words[bool(flags) :], Piece(" ", at))
            if "e" in flags:
                text = [piece._replace(text=unescaped(piece.text)) for piece in text]
            self.print(text if "n" in flags else [*text, Piece("\n", at)])
        return SUCCESS

    def _getopts(self, words: list[Text], at: Location) -> Status:
        if len(words) < 2:
            return FAILURE
        state, letters, name = self.state, joined(words[0]), joined(words[1])
        position = self.value("OPTIND") if "OPTIND" in state.variables else "1"
        if not re.fullmatch(r"[1-9]\d{0,3}", position or ""):
            return self._unknown([name, "OPTARG"], at)
        index = int(position or 1)
        rest = (words[2:] or state.arguments)[index - 1 :]
        option = joined(rest[0]) if rest else ""
        is_option = option.startswith("-") and option not in ("-", "--")
        takes_value = is_option and f"{option[1]}:" in letters
        if HOLE.match(option) or (is_option and option[2:] and not takes_value):
            return self._unknown([name, "OPTARG", "OPTIND"], at)
        index += is_option + (option == "--") + (takes_value and not option[2:])
        state.assign("OPTIND", [[Piece(str(index), at)]], at)
        if not is_option:
            return Status(False, DEFAULT if state.has_open_arguments else CERTAIN, ("@",))
        state.assign(name, [[Piece(option[1] if option[1] in letters else "?", at)]], at)
        value = [[Piece(option[2:], rest[0][0].at)]] if option[2:] else rest[1:2]
        state.assign("OPTARG", value * takes_value, at)
        return SUCCESS

    def _unknown(self, names: list[str], at: Location) -> Status:
        for name in names:
            self.state.assign(name, [self.hole(name, at)], at)
        return UNKNOWN

    def _let(self, words: list[Text], at: Location) -> Status:
        result = self.calculate(",".join(map(joined, words)), at)
        return Status(None if result is None else result != 0)

    def _mapfile(self, words: list[Text], at: Location) -> Status:
        name = joined(words[-1]) if words else "MAPFILE"
        if known_text(self.input) is None or self.input is None:
            return self._unknown([name], at)
        self.state.assign(name, split(splittable(self.input), "\n"), at)
        return SUCCESS

    def _read(self, words: list[Text], at: Location) -> Status:
        texts = [*map(joined, words)]
        values = {n + 1 for n, text in enumerate(texts) if re.fullmatch(r"-[rs]*[dnNptu]", text)}
        flags = "".join(text for n, text in enumerate(texts) if text[:1] == "-" and n not in values)
        names = [text for n, text in enumerate(texts) if text.isidentifier() and n not in values]
        given, self.input = self.input, None
        reads_all = "d" in flags and "" in texts
        if given is None or not names or set(flags) - set("-rasd") or ("d" in flags) != reads_all:
            return self._unknown(names, at)
        if not reads_all and "\n" in joined(given).rstrip("\n"):
            return self._unknown(names, at)
        fields = split(splittable(given), self.separators() + "\n")
        if "a" in flags:
            self.state.assign(names[0], fields, at)
        elif len(names) == 1:
            self.state.assign(names[0], [given if reads_all else _stripped(given)], at)
        elif len(fields) == len(names) and known_text(given) is not None:
            for name, field in zip(names, fields, strict=True):
                self.state.assign(name, [field], at)
        else:
            return self._unknown(names, at)
        return UNKNOWN if reads_all else SUCCESS

    def _set(self, words: list[Text], at: Location) -> Status:
        texts = [*map(joined, words)]
        end = texts.index("--") if "--" in texts else len(texts)
        if found := re.search(
            r"(?:^| )([-+])(?:[b-z]*a[a-z]*\b|o allexport)", " ".join(texts[:end])
        ):
            self.state.exports_all = found[1] == "-"
        if end < len(texts):
            self.state.arguments = words[end + 1 :]
        return SUCCESS

    def _shift(self, words: list[Text], at: Location) -> Status:
        count = self.calculate(joined(words[0]), at) if words else 1
        arguments = self.state.arguments
        self.state.arguments = (
            [self.hole("@", at)] * bool(arguments) if count is None else arguments[count:]
        )
        return SUCCESS

    def _unset(self, words: list[Text], at: Location) -> Status:
        for name in filter(str.isidentifier, map(joined, words)):
            self.state.variables[name] = Variable([], at)
        return SUCCESS

    def parse_options(self) -> None:
        """Set a variable for each `--name value`, as parse_options.sh of Kaldi and ESPnet does."""
        for flag, value in pairwise(self.state.arguments):
            if joined(flag).startswith("--"):
                self.state.assign(joined(flag)[2:].replace("-", "_"), [value], flag[0].at)
        self.state.arguments = []


def _stripped(text: Text) -> Text:
    return [Piece(joined(text).strip(), text[0].at)] if text else text
