"""A script's command line, and what argparse makes of it."""

from __future__ import annotations

import re
from typing import NamedTuple

from zdoctor.model.values import Location
from zdoctor.syntax.python.machine import Machine
from zdoctor.syntax.python.objects import Arguments, External, Instance, Library
from zdoctor.syntax.python.operators import truth
from zdoctor.syntax.tree import Entry, Node, Opaque, Scalar, Seq, is_none, text_of

_FLAG = re.compile(r"--?[A-Za-z]")
_GROUPS = ("add_argument_group", "add_mutually_exclusive_group")


class Flag(NamedTuple):
    name: str
    at: Location | None
    value: Node | None


class CommandLine(NamedTuple):
    flags: list[Flag]
    positional: list[Node]
    # A word whose text is not known, and which could therefore be any flags at all.
    unseen: Opaque | None

    @classmethod
    def split(cls, words: list[Node]) -> CommandLine:
        flags: list[Flag] = []
        positional, unseen = [], None
        for word in words:
            text = text_of(word) or ""
            if _FLAG.match(text):
                name, has_value, value = text.partition("=")
                flags.append(Flag(name, word.at, Scalar(value, word.at) if has_value else None))
            elif flags and flags[-1].value is None:
                flags[-1] = flags[-1]._replace(value=word)
            elif isinstance(word, Opaque):
                unseen = word
            else:
                positional.append(word)
        return cls(flags, positional, unseen)


class Argparse(Library):
    """Without a launch line, a script is read as it runs with its defaults."""

    def __init__(self, machine: Machine, words: list[Node]) -> None:
        self._machine, self._words = machine, words
        self._options: dict[Node, list[Arguments]] = {}
        self._defaults: dict[Node, dict[object, Entry]] = {}

    def constructed(self, instance: Instance) -> None:
        if "argparse.ArgumentParser" in instance.externals:
            parents = instance.arguments.node("parents")
            inherited = parents.items if isinstance(parents, Seq) else []
            self._options[instance] = [o for p in inherited for o in self._options.get(p, [])]
            self._defaults[instance] = {}

    def call(self, name: str, arguments: Arguments) -> Node | None:
        parser = arguments.node("parser", 0)
        if name == "deepspeed.add_config_arguments" and parser in self._options:
            self._options[parser].append(Arguments(arguments.at, [Scalar("--deepspeed_config")]))
            return parser
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if owner not in self._options:
            return None
        if name == "add_argument":
            self._options[owner].append(arguments)
        elif name == "set_defaults":
            self._defaults[owner].update(arguments.keywords.entries())
        elif name in ("parse_args", "parse_known_args"):
            result = self._parse(owner, arguments)
            return result if name == "parse_args" else Seq(result.at, [result, Opaque(result.at)])
        return owner if name in _GROUPS else None

    def _parse(self, parser: Node, arguments: Arguments) -> Instance:
        given, words = arguments.node("args", 0), self._words
        if isinstance(given, Seq) and given.exact:
            words = given.items
        line = CommandLine.split(words)
        result = Instance(External("argparse.Namespace"), arguments.at)
        options = [(option, _names(option)) for option in self._options[parser]]
        self._machine.tick(len(options) * (1 + len(line.flags)))
        for option, names in options:
            destination = _destination(option, names)
            entry = self._defaults[parser].get(destination) or self._default(option, names)
            result.slots.setdefault(destination, entry)
        for flag in line.flags:
            exact = [pair for pair in options if flag.name in pair[1]]
            shortened = [p for p in options if any(n.startswith(flag.name) for n in p[1])]
            negated = [pair for pair in options if flag.name.replace("--no-", "--", 1) in pair[1]]
            for option, names in (exact or shortened or negated)[:1]:
                value = self._given(option, flag, bool(exact or shortened))
                result.slots[_destination(option, names)] = Entry(flag.at, value)
        if line.unseen:
            self._machine.heap.forget(result, line.unseen)
        return result

    def _default(self, option: Arguments, names: list[str]) -> Entry:
        default, required = option.node("default"), option.node("required")
        is_positional = not any(name.startswith("-") for name in names)
        if is_positional or (required and truth(required) is not False):
            name = names[-1] if names else "an argument"
            needs = f"the value of {name}: pass the shell script that starts the job too"
            return Entry(option.at, Opaque(option.at, needs))
        implied = {"store_true": False, "store_false": True}.get(
            text_of(option.node("action")) or ""
        )
        default = default or Scalar(implied, option.at)
        return Entry(option.at, self._typed(option, default) if text_of(default) else default)

    def _given(self, option: Arguments, flag: Flag, positive: bool) -> Node:
        action = option.node("action")
        if isinstance(action, External) and action.name.endswith("BooleanOptionalAction"):
            return Scalar(positive, flag.at)
        if text_of(action) in ("store_true", "store_false"):
            return Scalar(text_of(action) == "store_true", flag.at)
        stores = is_none(action) or text_of(action) == "store"
        if stores and flag.value and is_none(option.node("nargs")):
            return self._typed(option, flag.value)
        return Opaque(flag.at)

    def _typed(self, option: Arguments, value: Node) -> Node:
        kind = option.node("type")
        return self._machine.call(kind, Arguments(value.at, [value])) if kind else value


def _names(option: Arguments) -> list[str]:
    return [name for name in map(text_of, option.positional) if name]


def _destination(option: Arguments, names: list[str]) -> str:
    longest = next((name for name in names if name.startswith("--")), names[0] if names else "")
    return text_of(option.node("dest")) or longest.lstrip("-").replace("-", "_")
