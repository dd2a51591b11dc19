"""A stub for the built-in functions that training scripts use to assemble their settings."""

from __future__ import annotations

from typing import Any

from zdoctor.interpreter.python.context import pushed
from zdoctor.interpreter.python.heap import either
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import (
    Arguments,
    Class,
    Environment,
    External,
    Instance,
    Member,
    PackageStub,
    PathValue,
    Super,
)
from zdoctor.interpreter.python.operators import (
    MAX_TEXT,
    any_number,
    any_true,
    as_text,
    boolean,
    truth,
    unknown,
)
from zdoctor.interpreter.python.taint import (
    TYPE_TEST,
    ByRank,
    Several,
    UnknownIterable,
    converted,
    on_each_rank,
    tainted,
)
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    is_none,
    may_be_unset,
    plain,
    text_of,
)

_PURE: dict[str, Any] = {"int": int, "float": float, "min": min, "max": max, "abs": abs}
_NUMBERS = ("int", "float", "len")
_SHORT_RANGE = 4
_DATA_TYPES = {"bool", "dict", "float", "int", "list", "set", "str", "tuple"}
_CONTAINER_TYPES = {
    **dict.fromkeys(("DictConfig", "Mapping", "MutableMapping"), ("dict",)),
    "ListConfig": ("list",),
    "Sequence": ("list", "tuple", "str"),
}


class BuiltinFunctions(PackageStub):
    """Models `dict`, `len`, `getattr` and the like. Other builtins return unknown values."""

    knows_the_job = False

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    def call(self, name: str, arguments: Arguments) -> Node | None:
        package, _, name = name.partition(".")
        if package != "builtins" or name == "open":
            return None
        at, given = arguments.at, arguments.positional
        return self._call(name, arguments) or (any_number if name in _NUMBERS else unknown)(
            at, *given
        )

    def _call(self, name: str, arguments: Arguments) -> Node | None:
        at, interpreter = arguments.at, self._interpreter
        match name, arguments.positional:
            case "super", _:
                frame = interpreter.frames[-1] if interpreter.frames else None
                if frame and frame.running_function and isinstance(frame.receiver, Instance):
                    return Super(frame.receiver, frame.running_function.owner, at)
            case "dict", _:
                result = Map(at)
                interpreter.call(Member(result, "update", at), arguments)
                return result
            case (("list" | "tuple" | "set"), []):
                return Seq(at, kind=name)
            case (("list" | "tuple" | "set"), [Seq() as source]):
                return Seq(at, source.items, name, source.node(MORE))
            case "vars", [Instance() as owner] if owner.is_constructed:
                return interpreter.attribute(owner, "__dict__", at)
            case "vars", [UnknownNode(options=[_, *_] as options)]:
                objects = [Arguments(at, [each]) for each in options if each and not is_none(each)]
                return either([self._call(name, each) or UnknownNode(at) for each in objects], at)
            case "iter", [source]:
                return interpreter.iterable(source, at)
            case "next", [source, *_]:
                return unknown(at, interpreter.iterable(source, at))
            case "sorted", [Seq() as source] if source.exact and not arguments.keywords.slots:
                if all(text_of(item) is not None for item in source.items):
                    return Seq(at, sorted(source.items, key=lambda item: text_of(item) or ""))
            case "locals", [] if interpreter.frames:
                return Map(at, Slots(interpreter.frames[-1].scope.slots.items()))
            case (("any" | "all"), [Seq() as source]):
                answers = [truth(item) for item in source.items]
                found = any_true(
                    (a if a is None else a is (name == "any") for a in answers), source.exact
                )
                return boolean(found if found is None else found is (name == "any"), at, source)
            case "zip", [_, *_] as sources if all(isinstance(s, Seq) and s.exact for s in sources):
                rows = zip(*(s.items for s in sources if isinstance(s, Seq)), strict=False)
                return Seq(at, [Seq(at, row, "tuple") for row in rows])
            case "len", [Scalar(value=str(text))]:
                return Scalar(len(text), at)
            case "len", [Map() | Seq() as sized] if sized.exact:
                return Scalar(len(sized.slots), at)
            case (("int" | "str"), [ByRank() as value]):
                change = External(f"builtins.{name}")
                return converted(value, lambda v: interpreter.call(change, Arguments(at, [v])), at)
            case "int", [Several() as count]:
                return count
            case "enumerate", [Seq() as source] if source.exact:
                return Seq(at, [Seq(at, [Scalar(i, at), n]) for i, n in enumerate(source.items)])
            case "enumerate", [source, *_]:
                source = interpreter.iterable(source, at)
                item = source.item if isinstance(source, UnknownIterable) else unknown(at, source)
                return UnknownIterable(Seq(at, [UnknownNode(at), item], "tuple"), source, at)
            case "str", [Scalar() as value]:
                return Scalar(as_text(value), value.at)
            case "bool", [value]:
                return on_each_rank(lambda each: boolean(truth(each), at, each), at, value)
            case "range", [Scalar(value=int(count))]:
                # A long range is interpreted for its first iteration, and once more to represent
                # the rest.
                numbers = [Scalar(n, at) for n in range(count if count <= _SHORT_RANGE else 1)]
                return Seq(at, numbers, more=UnknownNode(at) if count > len(numbers) else None)
            case "isinstance", [value, kinds]:
                return tainted(boolean(is_instance(value, kinds), at, value), TYPE_TEST)
            case "getattr", [owner, Scalar(value=str(attribute)), *default]:
                interpreter.usage.read_attribute(owner, attribute, at)
                if default and _has_attribute(owner, attribute) is False:
                    return default[0]
                with pushed(interpreter.context.within, "try" if default else None):
                    return interpreter.attribute(owner, attribute, at)
            case "getattr", _ if interpreter.on_read:
                interpreter.on_read("__dict__")
            case "hasattr", [owner, Scalar(value=str(attribute))]:
                interpreter.usage.read_attribute(owner, attribute, at)
                return tainted(boolean(_has_attribute(owner, attribute), at, owner), TYPE_TEST)
            case "setattr", [owner, key, value]:
                interpreter.usage.set(owner, text_of(key) or "", value, at)
                interpreter.heap.set_item(owner, key, Entry(at, value), at)
            case _, [first, *_] if name in _PURE and len(text_of(first) or "") < MAX_TEXT:
                try:
                    result = _PURE[name](*map(plain, arguments.positional))
                except (ValueError, TypeError, OverflowError):
                    return None
                return Scalar(result, first.at) if isinstance(result, int | float) else None
        return None


def _has_attribute(owner: Node, attribute: str) -> bool | None:
    """Return `hasattr(owner, attribute)`, or None if it is unknown."""
    if not isinstance(owner, Instance):
        return None
    if attribute in owner.slots:
        return None if may_be_unset(owner.slots[attribute]) else True
    if owner.method(attribute):
        return True
    return None if owner.externals or MORE in owner.slots else False


def is_instance(value: Node, kinds: Node) -> bool | None:
    """Return `isinstance(value, kinds)`, or None if it is unknown."""
    if isinstance(kinds, Seq):
        return any_true((is_instance(value, kind) for kind in kinds.items), kinds.exact)
    name = kinds.name.rpartition(".")[2] if isinstance(kinds, External | Class) else None
    if isinstance(value, Instance) and value.is_constructed and name:
        lineage = value.cls.mro if isinstance(value.cls, Class) else []
        if kinds in lineage or name in (e.rpartition(".")[2] for e in value.externals):
            return True
        # The bases of an external class are unknown, but it is assumed not to be a built-in data
        # type other than dict.
        is_user_class = isinstance(kinds, Class) or not value.externals
        return False if is_user_class or name in _DATA_TYPES - {"dict"} else None
    if isinstance(value, Several):
        return is_instance(Scalar(2), kinds)
    if isinstance(value, Scalar | Map | Seq) and name:
        actual = {Map: "dict", Environment: "dict", PathValue: "Path"}.get(
            type(value), getattr(value, "kind", None)
        )
        actual = actual or type(getattr(value, "value", None)).__name__
        if actual == name or (actual, name) == ("bool", "int"):
            return True
        if name in _CONTAINER_TYPES:
            # A config library's containers are plain data here, so only their origin tells.
            is_config = value.at is not None and not value.at.path.endswith(".py")
            is_certain = is_config or not name.endswith("Config")
            return (is_certain or None) if actual in _CONTAINER_TYPES[name] else False
        is_concrete = name in _DATA_TYPES or name == "Path" or name.endswith("Strategy")
        return False if is_concrete or isinstance(kinds, Class) else None
    return None
