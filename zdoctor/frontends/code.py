"""Answers the rules' questions about what a program calls, reads and sets."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

from zdoctor.frontends import read
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.usage import RecordedCall
from zdoctor.model.actions import Call, Code
from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Known, Location, Unknown, Value
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import Entry, Map, Slots


class InterpretedCode(Code):
    """The answers for an interpreted program. While it runs, they cover what it has done so far."""

    def __init__(self, interpreter: Interpreter, files: Files) -> None:
        self._usage, self._modules = interpreter.usage, interpreter.importer.modules
        self._files = files
        self._unreached: tuple[object, dict[str, Location]] = None, {}

    def calls(self, names: tuple[str, ...]) -> list[Call]:
        is_wanted = _matcher(names)
        return [
            Call(
                name, at, _settings(call), guards, call.loops, call.within, _marks(call), call.order
            )
            for (name, at, guards), call in self._usage.calls.items()
            if is_wanted(name)
        ]

    def uses(self, names: tuple[str, ...], after: int = 0) -> Value[str]:
        is_wanted = _matcher(names)
        for name, (at, order) in self._usage.names.items():
            if order > after and is_wanted(name):
                return Known(name, at)
        return self.may_use(names)

    def reads(self, key: str, at: Location | None) -> bool:
        return at in self._usage.looked_up or isinstance(self.may_use((key,)), Unknown)

    def may_use(self, names: tuple[str, ...]) -> Value[str]:
        """Return Unknown if code that was not interpreted, but may run, uses one of `names`."""
        # Searching that code is slow, and needless if no file has the word at all.
        words = (max(re.split(r"[.*]", name.partition("=")[0]), key=len) for name in names)
        pattern = "|".join(map(re.escape, words))
        if not any(self._files.mentions(path, pattern) for path in self._modules):
            return ABSENT
        from zdoctor.frontends.unreached import unreached_names

        if self._unreached[0] != (progress := len(self._usage.calls)):
            self._unreached = progress, unreached_names(self._usage)
        is_wanted = _matcher(names)
        for name, at in self._unreached[1].items():
            if is_wanted(name):
                word = name.partition("=")[0].rpartition(".")[2]
                return Unknown(f"to know whether the job reaches {word} at {at.path}:{at.line}")
        return ABSENT


@cache
def _matcher(names: tuple[str, ...]) -> Callable[[str], object]:
    endings = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return cache(re.compile(rf"(?:^|\.)(?:{endings})$").search)


def _settings(call: RecordedCall) -> Settings:
    given = call.arguments
    slots = Slots((str(n), Entry(node.at, node)) for n, node in enumerate(given.positional))
    slots.update(given.keywords.slots)
    return read.settings(Map(given.at, slots))


def _marks(call: RecordedCall) -> frozenset[str]:
    return frozenset(t if isinstance(t, str) else type(t).__name__.lower() for t in call.taints)
