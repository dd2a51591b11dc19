"""Matches a call's arguments to parameters."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

from zdoctor.interpreter.python.objects import Arguments, Class, Function, Instance
from zdoctor.parsers.tree import Entry, Map, Node, Seq, Slots, UnknownNode

Bindings = Iterator[tuple[Hashable, Entry]]


def bind(function: Function, arguments: Arguments) -> Bindings:
    """Yield each parameter's name and value. A parameter that gets no value is unknown."""
    signature, at = function.syntax.args, function.at
    ordered = [parameter.arg for parameter in signature.posonlyargs + signature.args]
    names = ordered + [parameter.arg for parameter in signature.kwonlyargs]
    # An unknown decorator, such as click's, may supply any argument, so the defaults may not apply.
    trusts_defaults = "unknown" not in function.decorators
    for position, name in enumerate(names):
        entry = arguments.entry(name, position if position < len(ordered) else None)
        if entry is None and trusts_defaults and name in function.defaults:
            entry = Entry(at, function.defaults[name])
        if entry is None:
            where = f"{at.path}:{at.line}" if at else ""
            entry = Entry(
                at, UnknownNode(at, f"the value passed as {name} to {function.name}() at {where}")
            )
        yield name, entry
    if signature.vararg:
        rest = Seq(at, arguments.positional[len(ordered) :], "tuple", arguments.more)
        yield signature.vararg.arg, Entry(at, rest)
    if signature.kwarg:
        others = (item for item in arguments.keywords.slots.items() if item[0] not in names)
        yield signature.kwarg.arg, Entry(at, Map(at, Slots(others)))


def bind_fields(
    cls: Class, arguments: Arguments, call: Callable[[Node, Arguments], Node]
) -> Bindings:
    """Yield the attributes that a dataclass's generated `__init__` would set."""
    lineage = [base for base in reversed(cls.mro) if isinstance(base, Class)]
    for position, name in enumerate(dict.fromkeys(n for base in lineage for n in base.fields)):
        default = cls.find(name) or UnknownNode(cls.at)
        if isinstance(default, Instance) and default.cls.name == "dataclasses.field":
            factory = default.arguments.node("default_factory")
            stated = default.arguments.node("default") or UnknownNode(default.at)
            default = call(factory, Arguments(default.at)) if factory else stated
        yield name, arguments.entry(name, position) or Entry(default.at, default)
