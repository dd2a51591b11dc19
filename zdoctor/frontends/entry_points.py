"""Models the libraries that build a command line from a function's or a dataclass's signature."""

from __future__ import annotations

import ast
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.lightning.cli_config import LayeredConfig
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.command_line import CommandLine, Flag, RejectedFlag
from zdoctor.interpreter.python.literals import literal
from zdoctor.interpreter.python.objects import (
    Arguments,
    Bound,
    Class,
    External,
    Function,
    Instance,
    PackageStub,
    PathValue,
    Scope,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

# For each library, the function that parses the command line, and the flag that names a config.
_LIBRARIES = {
    "fire": (("Fire",), None),
    "jsonargparse": (("CLI", "auto_cli"), "--config"),
    "tyro": (("cli",), None),
    "draccus": (("parse",), "--config_path"),
    "pyrallis": (("parse",), "--config_path"),
}


class _Parameter(NamedTuple):
    """A function's parameter or a dataclass's field. `types` are the classes in its annotation."""

    types: list[Node]
    default: Node | None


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
        types = [cls for each in self._parameters(function).values() for cls in each.types[:1]]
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
        parameters = self._parameters(target)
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
        command = self._bind_positional(library, target, line.positional, given)
        if layers.unseen or (line.positional and not command):
            return self._call_unseen(target, at)
        result = self._call(target, given, library, at)
        if command and isinstance(result, Instance):
            target = self._interpreter.attribute(result, command, at)
            parameters |= self._parameters(target)
            result = self._call(target, given, library, at)
        if MORE not in parameters:
            valid = tuple(f"--{name}" for name in parameters)
            for flag in (flags[name] for name in flags if name not in parameters):
                # Fire complains only after the function has returned.
                program.argparse.rejected_flags.append(
                    RejectedFlag(flag, at, valid, library == "fire")
                )
        return result

    def _bind_positional(
        self, library: str, target: Node, words: list[Node], given: Map
    ) -> str | None:
        """Move `words` to the parameters that take them, and return the method that one names."""
        methods = [
            w
            for w in words
            if isinstance(target, Class) and isinstance(target.find(text_of(w) or ""), Function)
        ]
        for name, parameter in self._parameters(target).items():
            takes = library == "fire" or (library == "jsonargparse" and parameter.default is None)
            if takes and name is not MORE and name not in given.slots and words[:1] != methods[:1]:
                given.slots[name] = Entry(words[0].at, words.pop(0))
        return text_of(methods[0]) if methods else None

    def _call(
        self, target: Node, given: Map, library: str, at: Location | None, base: Node | None = None
    ) -> Node:
        """Call `target` with the values in `given`, over the attributes of the object `base`."""
        parameters = self._parameters(target)
        keywords = Map(at, Slots(base.slots.items() if isinstance(base, Instance) else ()))
        for name, parameter in parameters.items() if library != "fire" else ():
            # A nested config is built even if the command line sets none of its fields.
            if parameter.default is None and any(map(_is_dataclass, parameter.types)):
                given.slots.setdefault(name, Entry(at, Map(at)))
        for name, entry in given.entries():
            if name in parameters or MORE in parameters:
                parameter = parameters.get(name, _Parameter([], None))
                if name in keywords.slots:
                    parameter = parameter._replace(default=keywords.node(name))
                keywords.slots[name] = entry._replace(
                    node=self._convert(entry.node, parameter, library)
                )
        return self._interpreter.call(target, Arguments(at, keywords=keywords))

    def _convert(self, node: Node, parameter: _Parameter, library: str) -> Node:
        """Return the value that the library makes of a word or of a config's section."""
        if library == "fire":
            return literal(node) or node
        classes = [each for each in parameter.types if isinstance(each, Class)]
        path = text_of(node.node("class_path")) if isinstance(node, Map) else None
        if path and isinstance(node, Map) and node.at and "." in path:
            module, _, name = path.rpartition(".")
            source = self._interpreter.importer.module(module, node.at)
            given = node.node("init_args") or Map(node.at)
            if isinstance(
                found := self._interpreter.attribute(source, name, node.at), Class
            ) and isinstance(given, Map):
                return self._call(found, given, library, node.at)
        if isinstance(node, Map) and classes:
            default = parameter.default if isinstance(parameter.default, Instance) else None
            cls = default.cls if default and isinstance(default.cls, Class) else classes[0]
            if not _is_dataclass(cls) or node.slots.keys() - self._parameters(cls).keys():
                return UnknownNode(node.at)
            return self._call(
                cls, node, library, node.at, default if default and default.cls is cls else None
            )
        if (text := text_of(node)) is None:
            return node
        names = {
            each.name.rpartition(".")[2] for each in parameter.types if isinstance(each, External)
        }
        if classes or names & {"list", "List", "tuple", "Tuple", "Sequence"}:
            return UnknownNode(node.at)
        if "Path" in names:
            return PathValue(text, node.at)
        if text == "None":
            return Scalar(None, node.at)
        return node if names - {"Optional", "Union"} == {"str"} else read.typed(node)

    def _parameters(self, target: Node) -> dict[object, _Parameter]:
        """Return the parameters of a callable by name, with `MORE` if it takes any keyword."""
        if isinstance(target, Class) and target.is_dataclass and not target.find("__init__"):
            lineage = [base for base in reversed(target.mro) if isinstance(base, Class)]
            found: dict[object, _Parameter] = {
                name: _Parameter(self._types(annotation, base.body), target.find(name))
                for base in lineage
                for name, annotation in base.annotations.items()
            }
            return (
                found if len(lineage) == len(target.mro) else {**found, MORE: _Parameter([], None)}
            )
        function = (
            target.find("__init__")
            if isinstance(target, Class)
            else getattr(target, "function", target)
        )
        if not isinstance(function, Function):
            return {}
        function = function.wraps or function
        signature = function.syntax.args
        listed = signature.args[not isinstance(target, Function) :] + signature.kwonlyargs
        found = {
            each.arg: _Parameter(
                self._types(each.annotation, function.closure), function.defaults.get(each.arg)
            )
            for each in listed
        }
        return {**found, MORE: _Parameter([], None)} if signature.kwarg else found

    def _types(self, annotation: ast.expr | None, scope: Scope) -> list[Node]:
        names = (
            n
            for n in ast.walk(annotation or ast.Constant(None))
            if isinstance(n, ast.Name | ast.Attribute)
        )
        nodes = (self._interpreter.evaluate(name, scope) for name in names)
        return [node for node in nodes if isinstance(node, Class | External)]

    def _call_unseen(self, target: Node, at: Location | None) -> Node:
        needs = f"the command-line arguments that are parsed at {at}"
        return self._interpreter.call(target, Arguments.unseen(at, needs))


def _is_dataclass(node: Node) -> bool:
    return isinstance(node, Class) and node.is_dataclass


def _read_flag(
    flag: Flag, parameters: dict[object, _Parameter], library: str
) -> tuple[list[str], Node]:
    """Return the keys that a flag sets, from the outermost, and its value."""
    keys = flag.name.lstrip("-").replace("-", "_").split(".")
    is_negated = False
    if flag.value is None and keys[-1] not in parameters:
        positive = keys[-1].removeprefix("no" if library == "fire" else "no_")
        is_negated, keys[-1] = positive != keys[-1], positive
    starts = [str(name) for name in parameters if str(name).startswith(keys[0])]
    abbreviates = len(keys[0]) == 1 if library == "fire" else library != "tyro"
    if abbreviates and len(starts) == 1 and MORE not in parameters:
        keys[0] = starts[0]
    return keys, flag.value or Scalar(not is_negated, flag.at)
