"""Splits a script's command line into flags, and models how argparse parses them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import (
    UNKNOWN_ARGV,
    Arguments,
    Class,
    External,
    Instance,
    PackageStub,
)
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import ByRank, rank
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, Scalar, Seq, UnknownNode, is_none, text_of

_FLAG = re.compile(r"--?[A-Za-z]")
_LOCAL_RANK = ("--local_rank", "--local-rank")
_ADDS_NO_OPTIONS = ("print_help", "print_usage", "error", "get_default", "set_defaults")
_GROUPS = ("add_argument_group", "add_mutually_exclusive_group")
_ANY_PARSER = Node(None)


class Flag(NamedTuple):
    """One flag of a command line, with the word that follows it or its `=value`."""

    name: str
    at: Location | None
    value: Node | None
    # The words between that value and the next flag. They also count as positional arguments.
    rest: tuple[Node, ...] = ()

    @property
    def field(self) -> str:
        """The name that the flag sets: `max_steps` for `--max-steps`."""
        return self.name.lstrip("-").replace("-", "_")


class CommandLine(NamedTuple):
    """A command line split into flags and positional arguments, without knowing the parser."""

    flags: list[Flag]
    positional: list[Node]
    # A word whose text is unknown, and which could therefore expand to any flags.
    unseen: UnknownNode | None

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
            elif isinstance(word, UnknownNode) and not isinstance(word, ByRank):
                unseen = word
            else:
                positional.append(word)
                if flags:
                    flags[-1] = flags[-1]._replace(rest=(*flags[-1].rest, word))
        return cls(flags, positional, unseen)


class RejectedFlag(NamedTuple):
    """A flag that the script's parser does not define. `valid` lists those that it does."""

    flag: Flag
    parsed_at: Location | None
    valid: tuple[str, ...]
    # True if the job runs without the flag, instead of exiting at once.
    is_ignored: bool = False


class Argparse(PackageStub):
    """A stub for argparse. Without a launch command, every option takes its default."""

    def __init__(self, interpreter: Interpreter, words: list[Node] | None) -> None:
        """`words` are the script's arguments, or None if its launch command is not known."""
        self._interpreter, self._words = interpreter, words
        # If True, a `store_true` or `store_false` flag that is not passed is unknown, instead of
        # taking its default.
        self.switches_are_unknown = False
        # Set by a parser that gave its options their defaults because the command is not known.
        self.took_defaults = False
        self.rejected_flags: list[RejectedFlag] = []
        # Parsers that may have options which the interpreter has not seen.
        self._incomplete: set[Node] = set()
        self._options: dict[Node, list[Arguments]] = {}
        self._defaults: dict[Node, dict[object, Entry]] = {}

    def constructed(self, instance: Instance) -> None:
        if "argparse.ArgumentParser" in instance.externals:
            parents = instance.arguments.node("parents")
            inherited = parents.items if isinstance(parents, Seq) else []
            self._options[instance] = [o for p in inherited for o in self._options.get(p, [])]
            self._defaults[instance] = {
                k: e for p in inherited for k, e in self._defaults.get(p, {}).items()
            }
            knows_parents = is_none(parents) or (
                isinstance(parents, Seq)
                and parents.exact
                and all(p in self._options and p not in self._incomplete for p in inherited)
            )
            is_plain = knows_parents and not isinstance(instance.cls, Class)
            if not is_plain or instance.arguments.node("fromfile_prefix_chars"):
                self._incomplete.add(instance)

    def add_options(
        self, parser: Node, names: Iterable[str], kind: Node, at: Location | None
    ) -> None:
        """Add options that a library defines. Each has the type `kind` and an optional value."""
        for name in names if parser in self._options else ():
            option = Arguments(at, [Scalar(f"--{name}")])
            for key, node in (("type", kind), ("nargs", Scalar("?")), ("const", Scalar(True))):
                option.keywords.slots[key] = Entry(None, node)
            self._options[parser].append(option)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if isinstance(owner, External) and (owner.name, name) == ("sys", "argv"):
            # The script may remove flags from `sys.argv` before its parser sees them.
            self._incomplete.add(_ANY_PARSER)
            if self._words is not None and not CommandLine.split(self._words).unseen:
                return Seq(at, [UnknownNode(at), *self._words])
            if self._words is None:
                return Seq(at, [UnknownNode(at)], UNKNOWN_ARGV, UnknownNode(at))
        return None

    def call(self, name: str, arguments: Arguments) -> Node | None:
        parser = arguments.node("parser", 0)
        if name == "deepspeed.add_config_arguments" and parser in self._options:
            for flag in ("deepspeed", "deepscale"):
                switch = Arguments(arguments.at, [Scalar(f"--{flag}")])
                switch.keywords.slots["action"] = Entry(None, Scalar("store_true"))
                path = Arguments(arguments.at, [Scalar(f"--{flag}_config")])
                self._options[parser] += [switch, path]
            return parser
        self._incomplete.update(node for node in arguments.nodes() if node in self._options)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if owner not in self._options:
            return self.call("", arguments)
        if name == "add_argument":
            self._options[owner].append(arguments)
            if arguments.more or len(_names(arguments)) < len(arguments.positional):
                self._incomplete.add(owner)
        elif name == "set_defaults":
            self._defaults[owner].update(arguments.keywords.entries())
        elif name in ("parse_args", "parse_known_args"):
            result = self._parse(owner, arguments, is_strict=name == "parse_args")
            if name == "parse_args":
                return result
            return Seq(result.at, [result, self._left_over(owner, result.at)])
        elif name not in (*_GROUPS, *_ADDS_NO_OPTIONS):
            self._incomplete.add(owner)
        return owner if name in _GROUPS else None

    def _parse(self, parser: Node, arguments: Arguments, is_strict: bool) -> Instance:
        """Return the Namespace from `parse_args`. If `is_strict`, record the rejected flags."""
        given, words = arguments.node("args", 0), self._words or []
        if isinstance(given, Seq) and given.exact:
            words = given.items
        line = CommandLine.split(words)
        result = Instance(External("argparse.Namespace"), arguments.at)
        options = [(option, _names(option)) for option in self._options[parser]]
        self._interpreter.tick(len(options) * (1 + len(line.flags)))
        for option, names in options:
            destination = _destination(option, names)
            entry = self._defaults[parser].get(destination) or self._default(option, names)
            result.slots.setdefault(destination, entry)
            if self._words is None and set(names) & set(_LOCAL_RANK):
                result.slots[destination] = Entry(option.at, rank(option.at))
        for key, entry in self._defaults[parser].items():
            result.slots.setdefault(key, entry)
        takes_rest = any(isinstance(option.node("nargs"), External) for option, _ in options)
        is_strict &= is_none(given) and not (takes_rest or self._incomplete & {parser, _ANY_PARSER})
        self._bind_positional(result, options, line)
        for flag in line.flags:
            exact = [pair for pair in options if flag.name in pair[1]]
            abbreviated = [p for p in options if any(n.startswith(flag.name) for n in p[1])]
            negated = [pair for pair in options if flag.name.replace("--no-", "--", 1) in pair[1]]
            for option, names in (exact or abbreviated or negated)[:1]:
                value = self._flag_value(option, flag, bool(exact or abbreviated))
                key = _destination(option, names)
                result.slots[key] = Entry(flag.at, value, result.slots[key])
            if is_strict and not (exact or abbreviated or negated) and flag.name.startswith("--"):
                valid = tuple(name for _, names in options for name in names)
                self.rejected_flags.append(RejectedFlag(flag, arguments.at, valid))
        if line.unseen:
            self._interpreter.heap.forget(result, line.unseen)
        return result

    def _left_over(self, parser: Node, at: Location | None) -> Node:
        """Return the rest from `parse_known_args`, which is known only if it is empty."""
        line = CommandLine.split(self._words or [])
        names = {name for option in self._options[parser] for name in _names(option)}
        is_empty = not (line.unseen or line.positional) and all(f.name in names for f in line.flags)
        return Seq(at) if is_empty and self._words is not None else UnknownNode(at)

    def _bind_positional(
        self, result: Instance, options: list[tuple[Arguments, list[str]]], line: CommandLine
    ) -> None:
        wanted = [pair for pair in options if pair[1] and not pair[1][0].startswith("-")]
        if len(wanted) == len(line.positional) and not any(o.node("nargs") for o, _ in wanted):
            for (option, names), word in zip(wanted, line.positional, strict=True):
                result.slots[names[0]] = Entry(word.at, self._apply_type(option, word))

    def _default(self, option: Arguments, names: list[str]) -> Entry:
        default, required = option.node("default"), option.node("required")
        is_positional = not any(name.startswith("-") for name in names)
        if is_positional or (required and truth(required) is not False):
            name = names[-1] if names else "an argument"
            needs = f"the value of {name}: pass the shell script that starts the job too"
            return Entry(option.at, UnknownNode(option.at, needs))
        implied = {"store_true": False, "store_false": True}.get(
            text_of(option.node("action")) or ""
        )
        self.took_defaults |= implied is not None and self._words is None
        if implied is not None and self.switches_are_unknown:
            return Entry(option.at, UnknownNode(option.at))
        default = default or Scalar(implied, option.at)
        return Entry(option.at, self._apply_type(option, default) if text_of(default) else default)

    def _flag_value(self, option: Arguments, flag: Flag, positive: bool) -> Node:
        """Return the value that `flag` stores. `positive` is False for the `--no-` form."""
        # The shell script adds this flag on some paths only.
        if isinstance(flag.value, UnknownNode) and None in flag.value.options:
            return UnknownNode(flag.at, flag.value.needs)
        action = option.node("action")
        if isinstance(action, External) and action.name.endswith("BooleanOptionalAction"):
            return Scalar(positive, flag.at)
        if text_of(action) in ("store_true", "store_false"):
            return Scalar(text_of(action) == "store_true", flag.at)
        stores = is_none(action) or text_of(action) == "store"
        count = option.node("nargs")
        if text_of(action) == "store_const" or (text_of(count) == "?" and not flag.value):
            return option.node("const") or Scalar(None, flag.at)
        if stores and flag.value and (is_none(count) or text_of(count) == "?"):
            return self._apply_type(option, flag.value)
        if stores and flag.value and text_of(count) in ("*", "+"):
            words = (flag.value, *flag.rest)
            return Seq(flag.at, [self._apply_type(option, word) for word in words])
        return UnknownNode(flag.at)

    def _apply_type(self, option: Arguments, value: Node) -> Node:
        kind = option.node("type")
        return self._interpreter.call(kind, Arguments(value.at, [value])) if kind else value


def _names(option: Arguments) -> list[str]:
    return [name for name in map(text_of, option.positional) if name]


def _destination(option: Arguments, names: list[str]) -> str:
    """Return the Namespace attribute in which argparse stores the option."""
    longest = next((name for name in names if name.startswith("--")), names[0] if names else "")
    return text_of(option.node("dest")) or longest.lstrip("-").replace("-", "_")
