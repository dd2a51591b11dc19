"""Models `fire.Fire`, `jsonargparse.CLI`, `tyro.cli`, and draccus's and pyrallis's parsers."""

from __future__ import annotations

from zdoctor.frontends.entry_points.parameters import Parameter, Signatures
from zdoctor.frontends.lightning.cli_config import LayeredConfig
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.command_line import CommandLine, Flag, RejectedFlag
from zdoctor.interpreter.python.objects import (
    Arguments,
    Bound,
    Class,
    External,
    Function,
    Instance,
    PackageStub,
    Scope,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, UnknownNode, text_of

# For each library, the function that parses the command line, and the flag that names a config.
_LIBRARIES = {
    "fire": (("Fire",), None),
    "jsonargparse": (("CLI", "auto_cli"), "--config"),
    "tyro": (("cli",), None),
    "draccus": (("parse",), "--config_path"),
    "pyrallis": (("parse",), "--config_path"),
}
_OWN_FLAGS = {"h", "help", "print_config"}


class EntryPointStub(PackageStub):
    """Calls the target of `fire.Fire`, `tyro.cli` and the like with the job's command line.

    Without a launch command, every parameter takes its default, as under argparse.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, program.interpreter
        self._wrapped: dict[Node, tuple[str, Function]] = {}

    def call(self, name: str, arguments: Arguments) -> Node | None:
        library, last = name.partition(".")[0], name.rpartition(".")[2]
        if library not in _LIBRARIES or last not in _LIBRARIES[library][0]:
            return None
        given = (arguments.node(key, 0) for key in ("component", "components", "config_class", "f"))
        main = next(iter(self._interpreter.importer.modules.values()))
        target = next(filter(None, given), main)
        if any(arguments.node(key) for key in ("command", "args", "default", "set_defaults")):
            return self._call_unseen(target, arguments.at)
        return self._run(library, target, arguments.at, arguments.node("config_path"))

    def decorate(self, decorator: Node, function: Function) -> Node | None:
        if not (isinstance(decorator, Instance) and decorator.name == "wrap"):
            return None
        if (library := decorator.cls.name.partition(".")[0]) not in _LIBRARIES:
            return None
        main = Instance(External(f"{library}.Main"), function.at)
        main.slots["__wrapped__"] = Entry(function.at, function)
        self._wrapped[main] = library, function
        return main

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if owner not in self._wrapped or name != "__call__":
            return None
        library, function = self._wrapped[owner]
        parameters = Signatures(self._interpreter, library).parameters(function)
        types = [cls for each in parameters.values() for cls in each.types[:1]]
        config = self._run(library, types[0], arguments.at) if types else UnknownNode(arguments.at)
        return self._interpreter.call(function, Arguments(arguments.at, [config]))

    def _run(
        self, library: str, target: Node, at: Location | None, file: Node | None = None
    ) -> Node:
        program = self._program
        program.argparse.took_defaults = program.start.words is None
        line = CommandLine.split(program.start.words or [])
        # A mapping or a module offers subcommands.
        while isinstance(target, Map | Scope):
            name = text_of(line.positional.pop(0)) if line.positional else None
            target = (
                target.node((name or "").replace("-", "_")) or target.node(name) or UnknownNode(at)
            )
        if line.unseen or program.argparse.switches_are_unknown:
            return self._call_unseen(target, at)
        if not isinstance(target, Function | Bound | Class):
            return UnknownNode(at)
        signatures = Signatures(self._interpreter, library)
        parameters = signatures.parameters(target)
        layers = LayeredConfig(program.references, at or Location(program.entry), "other")
        if text_of(file) and file:
            layers.add_file(file)
        flags = {}
        for flag in line.flags:
            if flag.name == _LIBRARIES[library][1] and flag.value:
                layers.add_file(flag.value)
            else:
                keys, value = _read_flag(flag, parameters, library)
                layers.set(keys, Entry(flag.at, value))
                flags[keys[0]] = flag
        given = layers.root
        command = _bind_positional(library, target, parameters, line.positional, given)
        if layers.unseen or (line.positional and not command):
            return self._call_unseen(target, at)
        result = signatures.call(target, given, at)
        if command and isinstance(result, Instance):
            target = self._interpreter.attribute(result, command, at)
            parameters |= signatures.parameters(target)
            result = signatures.call(target, given, at)
        # tyro's markers rename flags.
        if MORE not in parameters and not program.may_have_used("tyro.conf*"):
            valid = tuple(f"--{name}" for name in parameters)
            for name in sorted(flags.keys() - parameters.keys() - _OWN_FLAGS):
                # Fire complains only after the function has returned.
                rejected = RejectedFlag(flags[name], at, valid, library == "fire")
                program.argparse.rejected_flags.append(rejected)
        return result

    def _call_unseen(self, target: Node, at: Location | None) -> Node:
        needs = f"the command-line arguments that are parsed at {at}"
        return self._interpreter.call(target, Arguments.unseen(at, needs))


def _bind_positional(
    library: str, target: Node, parameters: dict[object, Parameter], words: list[Node], given: Map
) -> str | None:
    """Move `words` to the parameters that take them, and return the method that one names."""
    find = target.find if isinstance(target, Class) else lambda name: None
    methods = [word for word in words if isinstance(find(text_of(word) or ""), Function)]
    for name, parameter in parameters.items():
        takes = library == "fire" or (library == "jsonargparse" and parameter.default is None)
        if takes and name is not MORE and name not in given.slots and words[:1] != methods[:1]:
            given.slots[name] = Entry(words[0].at, words.pop(0))
    return text_of(methods[0]) if methods else None


def _read_flag(
    flag: Flag, parameters: dict[object, Parameter], library: str
) -> tuple[list[str], Node]:
    """Return the keys that a flag sets, from the outermost, and its value."""
    keys = flag.field.split(".")
    is_negated = False
    if flag.value is None and keys[-1] not in parameters:
        positive = keys[-1].removeprefix("no" if library == "fire" else "no_")
        is_negated, keys[-1] = positive != keys[-1], positive
    starts = [str(name) for name in parameters if str(name).startswith(keys[0])]
    abbreviates = len(keys[0]) == 1 if library == "fire" else library != "tyro"
    if abbreviates and len(starts) == 1 and MORE not in parameters:
        keys[0] = starts[0]
    return keys, flag.value or Scalar(not is_negated, flag.at)
