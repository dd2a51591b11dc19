"""Reads the parameters of a function or a dataclass, and calls it with values from flags."""

from __future__ import annotations

import ast
from typing import NamedTuple

from zdoctor.frontends import read
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.literals import literal
from zdoctor.interpreter.python.objects import (
    Arguments,
    Class,
    External,
    Function,
    Instance,
    PathValue,
    Scope,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Slots, UnknownNode, text_of

_SEQUENCES = {"list", "List", "tuple", "Tuple", "Sequence"}


class Parameter(NamedTuple):
    """A function's parameter or a dataclass's field. `types` are the classes in its annotation."""

    types: tuple[Node, ...] = ()
    default: Node | None = None


class Signatures:
    """Matches values to parameters as `library` does."""

    def __init__(self, interpreter: Interpreter, library: str) -> None:
        self._interpreter, self._library = interpreter, library

    def parameters(self, target: Node) -> dict[object, Parameter]:
        """Return the parameters of a callable by name, with `MORE` if it may take any others."""
        found: dict[object, Parameter] = {}
        if isinstance(target, Class) and not target.find("__init__"):
            lineage = [base for base in reversed(target.mro) if isinstance(base, Class)]
            for base in lineage:
                for name, annotation in base.annotations.items():
                    found[name] = Parameter(self._types(annotation, base.body), target.find(name))
            return found if len(lineage) == len(target.mro) else {**found, MORE: Parameter()}
        function = target.find("__init__") if isinstance(target, Class) else target
        function = getattr(function, "function", function)
        if not isinstance(function, Function):
            return {MORE: Parameter()}
        function = function.wraps or function
        signature = function.syntax.args
        for each in signature.args[not isinstance(target, Function) :] + signature.kwonlyargs:
            types = self._types(each.annotation, function.closure)
            found[each.arg] = Parameter(types, function.defaults.get(each.arg))
        is_open = signature.kwarg or "unknown" in function.decorators
        return {**found, MORE: Parameter()} if is_open else found

    def call(self, target: Node, given: Map, at: Location | None, base: Node | None = None) -> Node:
        """Call `target` with the values in `given`, over the attributes of the object `base`."""
        parameters = self.parameters(target)
        keywords = Map(at, Slots(base.slots.items() if isinstance(base, Instance) else ()))
        for name, parameter in parameters.items() if self._library != "fire" else ():
            # A nested config is built even if the command line sets none of its fields.
            if parameter.default is None and any(map(_is_dataclass, parameter.types)):
                given.slots.setdefault(name, Entry(at, Map(at)))
        for name, entry in given.entries():
            if name in parameters or MORE in parameters:
                types, default = parameters.get(name, Parameter())
                value = self._convert(entry.node, Parameter(types, keywords.node(name) or default))
                keywords.slots[name] = entry._replace(node=value)
        return self._interpreter.call(target, Arguments(at, keywords=keywords))

    def _convert(self, node: Node, parameter: Parameter) -> Node:
        """Return the value that the library makes of a word or of a config's section."""
        if isinstance(node, UnknownNode):
            # With its options, a flag that is passed on some paths only would read as passed.
            return UnknownNode(node.at, node.needs)
        if self._library == "fire":
            return literal(node) or node
        classes = [each for each in parameter.types if isinstance(each, Class)]
        if isinstance(node, Map):
            return self._named_class(node) or self._section(node, classes, parameter.default)
        if (text := text_of(node)) is None:
            return node
        names = {t.name.rpartition(".")[2] for t in parameter.types if isinstance(t, External)}
        if classes or names & _SEQUENCES:
            return UnknownNode(node.at)
        if text == "None":
            return Scalar(None, node.at)
        if "Path" in names:
            return PathValue(text, node.at)
        return node if names - {"Optional", "Union"} == {"str"} else read.typed(node)

    def _named_class(self, section: Map) -> Node | None:
        """Build the user's own class that a section names in its `class_path`, if it has one."""
        module, _, name = (text_of(section.node("class_path")) or "").rpartition(".")
        given, at = section.node("init_args") or Map(section.at), section.at
        if not (module and at and isinstance(given, Map)):
            return None
        cls = self._interpreter.attribute(self._interpreter.importer.module(module, at), name, at)
        return self.call(cls, given, at) if isinstance(cls, Class) else None

    def _section(self, section: Map, classes: list[Class], default: Node | None) -> Node:
        if not classes:
            return section
        base = default if isinstance(default, Instance) and _is_dataclass(default.cls) else None
        cls = base.cls if base else classes[0]
        if not _is_dataclass(cls) or section.slots.keys() - self.parameters(cls).keys():
            return UnknownNode(section.at)
        return self.call(cls, section, section.at, base)

    def _types(self, annotation: ast.expr | None, scope: Scope) -> tuple[Node, ...]:
        parts = ast.walk(annotation) if annotation else ()
        names = (part for part in parts if isinstance(part, ast.Name | ast.Attribute))
        nodes = (self._interpreter.evaluate(name, scope) for name in names)
        return tuple(node for node in nodes if isinstance(node, Class | External))


def _is_dataclass(node: Node) -> bool:
    return isinstance(node, Class) and node.is_dataclass
