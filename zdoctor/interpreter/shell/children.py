"""Follows the other scripts that a script sources, runs or submits, and the files it writes."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from zdoctor.interpreter.shell import syntax, wrappers
from zdoctor.interpreter.shell.builtins import Builtins
from zdoctor.interpreter.shell.commands import Document, nodes
from zdoctor.interpreter.shell.conditions import SUCCESS, UNKNOWN, Status
from zdoctor.interpreter.shell.sources import Source
from zdoctor.interpreter.shell.state import Jump, State, Submission, Variable
from zdoctor.interpreter.shell.text import HOLE, Piece, Text, bounded, joined, known_text, separated
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files, find
from zdoctor.parsers.tree import NotAnalyzed

# Returns the variables that the scheduler sets for a job.
Scheduler = Callable[[Submission], Mapping[str, tuple[str, Location]]]
_SHELLS = ("bash", "sh", "zsh", "dash")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
# What follows one of these belongs to a Python program.
_PYTHON = re.compile(r"python[\d.]*|torchrun|deepspeed|accelerate|.*\.py")
_SBATCH_SWITCH = re.compile(
    r"--(parsable|exclusive|(no-)?requeue|wait|hold|overcommit|oversubscribe|contiguous|quiet|"
    r"verbose|test-only|spread-job|no-kill|get-user-env|use-min-nodes)|-[WHOsQvk]|--.*=.*|-\w.+",
    re.S,
)


class Children(Builtins, ABC):
    """Interprets `source`, `bash`, `ssh` and `sbatch`."""

    def __init__(self, files: Files, state: State, source: Source, scheduler: Scheduler) -> None:
        super().__init__(state, source)
        self._files, self._scheduler = files, scheduler
        self._functions: dict[str, tuple[syntax.Statement, Source]] = {}
        self._running: list[object] = []
        self._unknown_conditions = self._in_background = 0
        # The files that the script has written so far, by base name, with their text if known.
        self._written: dict[str, Text | None] = {}
        self._documents: dict[str, Document | None] = {}

    @abstractmethod
    def _until(self, jump: Jump, body: Sequence[syntax.Statement]) -> Status:
        """Interpret statements, and go on after them if they are left by `jump`."""

    def submit(self, submission: Submission) -> None:
        """Set the variables that the scheduler sets for this job."""
        self.state.submission = submission
        for name, (value, at) in self._scheduler(submission).items():
            self.state.variables[name] = Variable([[Piece(value, at)]], None, True)

    def read(self, source: Source, ends_by: Jump) -> Status:
        """Interpret a script in the current shell. One that is already running is skipped."""
        if (key := source.path or source.text) in self._running or not source.text.strip():
            return UNKNOWN
        self._tick(len(source.text) // 500)
        return self._call(key, source, ends_by, source.parse(self.script).statements)

    def _call(
        self, key: object, source: Source, ends_by: Jump, body: Sequence[syntax.Statement]
    ) -> Status:
        outer, self.source = self.source, source
        self._running.append(key)
        status = self._until(ends_by, body)
        self._running.pop()
        self.source = outer
        return status

    def write(self, target: str, appends: bool, text: Text | None) -> None:
        """Record that the script writes a file."""
        name, text = os.path.basename(target), None if self._unknown_conditions else text
        document = Document(joined(text), text[0].at) if text and not appends else None
        if appends:
            before = self._written.get(name)
            text = None if before is None or text is None else bounded(before + text)
        self._written[name] = text
        # Each command keeps the documents of its own time.
        self._documents = {**self._documents, name: document}

    def _pass(self, arguments: list[Text]) -> None:
        self.state.arguments, self.state.has_open_arguments = arguments, "@" in self.empty_reads

    def _source(self, words: list[Text]) -> Status:
        name, outer = joined(words[0]), (self.state.arguments, self.state.has_open_arguments)
        if name.endswith("parse_options.sh"):
            self.parse_options()
        elif name.endswith("activate"):
            self._activate(words[1:], name.removesuffix("/bin/activate"), words[0][0].at)
        elif source := self._open(words[0]):
            if words[1:]:
                self._pass(words[1:])
            self.read(source, "return")
            if words[1:]:
                self.state.arguments, self.state.has_open_arguments = outer
        elif not name.endswith("conda.sh"):
            self.state.after_unread_source = True
        return SUCCESS

    def _activate(self, arguments: list[Text], folder: str, at: Location) -> None:
        """Export the variable by which conda or a virtual environment says that it is active."""
        if arguments:
            self.state.assign("CONDA_DEFAULT_ENV", arguments[-1:], at, exports=True)
        else:
            self.state.assign("VIRTUAL_ENV", [[Piece(folder, at)]], at, exports=True)

    def _inherited(self, wrapper: list[Text]) -> State:
        """Return a copy of the state, with the variables that a wrapper such as `env` sets."""
        state, texts = self.state.copy(), [*map(joined, wrapper)]
        if any(wrappers.name_of(text) in wrappers.ISOLATED for text in texts):
            # What the container or the other host sets by itself is not known.
            state.variables = {n: v for n, v in state.variables.items() if n in texts}
            state.after_unread_source = True
        for index, setting in wrappers.variables_set(texts):
            (name, _, value), at = setting.partition("="), wrapper[index][0].at
            state.assign(name, [[Piece(value, at)]], at, exports=True)
        return state

    def _other_shell(self, words: list[Text]) -> Status | None:
        """Interpret `bash -c TEXT`, `sbatch` or another script, possibly under a wrapper.

        Return None if the command is none of those.
        """
        texts = [_known_name(word) for word in words]
        if (index := wrappers.quoted_command([*map(joined, words)])) is not None:
            command = separated(words[index:], Piece(" ", words[index][0].at))
            return self._child(words[:index], Source(command), [])
        for index in wrappers.command_starts(texts):
            name, wrapper, rest = wrappers.name_of(texts[index]), words[:index], words[index + 1 :]
            if _PYTHON.fullmatch(name):
                break
            if name == "sbatch":
                return self._sbatch(rest, words[index][0].at)
            if name in _SHELLS:
                return self._bash(wrapper, rest)
            if name.endswith(_SCRIPT_SUFFIXES) or self._is_script(words[index]):
                return self._child(wrapper, self._required(words[index]), rest)
        return None

    def _bash(self, wrapper: list[Text], words: list[Text]) -> Status:
        flags = ""
        while words and (flag := joined(words[0])).startswith(("-", "+")):
            flags += "" if flag.startswith("--") else flag
            words = words[2 if flag.endswith(("o", "O")) and flag[1] != "-" else 1 :]
        if "c" in flags and words:
            return self._child(wrapper, Source(words[0]), words[2:])
        if "s" in flags or not words:
            return self._child(wrapper, Source(self.input) if self.input else None, words)
        return self._child(wrapper, self._required(words[0]), words[1:])

    def _sbatch(self, words: list[Text], at: Location) -> Status:
        flags: list[Text] = []
        wrapped, index = None, 0
        texts = [*map(joined, words)]
        script = next((n for n, text in enumerate(texts) if text.endswith(_SCRIPT_SUFFIXES)), 0)
        while index < len(words):
            # An unknown word before the script's name stands for more flags.
            is_unknown = index < script and HOLE.fullmatch(texts[index])
            if not (is_unknown or texts[index].startswith("-")):
                break
            flag = texts[index]
            size = 1 if is_unknown or _SBATCH_SWITCH.fullmatch(flag) else 2
            given, index = words[index : index + size], index + size
            if flag.partition("=")[0] != "--wrap":
                flags += given
            elif size == 2:
                wrapped = given[-1]
            else:
                head, *tail = given[0]
                wrapped = [head._replace(text=head.text.removeprefix("--wrap=")), *tail]
        if wrapped or index >= len(words):
            text = wrapped or self.input
            source = Source(text) if text else None
        else:
            source = self._required(words[index])
        if source is None:
            self.print(None)
            return UNKNOWN
        submission = Submission((*source.directives(),), (*nodes(flags, self.holes),), at)
        outer, self.state = self.state, self._inherited(flags)
        self.state.under, self._in_background, background = [], 0, self._in_background
        self.state.variables = {n: v for n, v in self.state.variables.items() if v.at}
        self.submit(submission)
        self._child([], source, words[index + 1 :])
        self.state, self._in_background = outer, background
        self.print(None)
        return UNKNOWN

    def _child(self, wrapper: list[Text], source: Source | None, arguments: list[Text]) -> Status:
        """Interpret a script in a new shell, which inherits only the exported variables."""
        if source is None:
            self.print(None)
            return UNKNOWN
        outer, self.state = self.state, self._inherited(wrapper)
        state = self.state
        state.variables = {name: each for name, each in state.variables.items() if each.is_exported}
        state.under, state.script = outer.under + wrapper, source.path or outer.script
        state.exports_all = False
        self._pass(arguments)
        frames, functions, self.frames = self.frames, dict(self._functions), []
        self.read(source, "exit")
        self.state, self.frames, self._functions = outer, frames, functions
        return UNKNOWN

    def _required(self, word: Text) -> Source | None:
        """Open a script that is run, and record a gap if that fails."""
        if (source := self._open(word)) is None:
            name = known_text(word)
            why = f"{name} was not found" if name else "the script's name is known only at run time"
            self.script.gaps.append((word[0].at, f"{why}, so what it starts was not followed"))
        return source

    def _is_script(self, word: Text) -> bool:
        """Return whether a command such as `./launch` is one of the project's shell scripts."""
        name, at = joined(word), word[0].at
        if os.path.basename(name) in self._written:
            return joined(self._written[os.path.basename(name)] or []).startswith("#!/bin/")
        path = name.startswith(("./", "../")) and find(name, at.path, self.state.working_dir)
        return bool(path and re.match(r"#!.*\b(ba)?sh\b", "".join(self._files.lines(path)[:1])))

    def _open(self, word: Text) -> Source | None:
        """Return a script that was written earlier or is on disk, or None if it cannot be read."""
        self._tick(20)
        name, at = joined(word), word[0].at
        if os.path.basename(name) in self._written:
            written = self._written[os.path.basename(name)]
            return Source(written) if written else None
        # After an unknown folder, as in $ROOT/scripts/run.sh, the rest is looked up as usual.
        tail = HOLE.split(name)[-1]
        name = name if tail == name else tail[1:] * tail.startswith(os.sep)
        if not (path := name and find(name, at.path, self.state.working_dir)):
            return None
        try:
            text = self._files.display_text(path)
        except NotAnalyzed:
            return None
        self.script.others.append(path)
        return Source.of_file(path, text)


def _known_name(word: Text) -> str:
    """Return a word, or its base name if only its folder is unknown, or else ""."""
    text = joined(word)
    if not HOLE.search(text):
        return text
    name = wrappers.name_of(text)
    return "" if HOLE.search(name) or "=" in text else name


def wrapper_length(words: list[Text]) -> int:
    """Return the number of words that belong to wrappers, before a Python program or launcher."""
    texts = [_known_name(word) for word in words[:200]]
    starts = wrappers.command_starts(texts)
    return next((n for n in starts if _PYTHON.fullmatch(wrappers.name_of(texts[n]))), 0)
