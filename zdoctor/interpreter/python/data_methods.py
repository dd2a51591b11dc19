"""A stub for the methods of dicts, lists and strings."""

from __future__ import annotations

from zdoctor.interpreter.python.heap import Heap, either
from zdoctor.interpreter.python.objects import Arguments, PackageStub
from zdoctor.interpreter.python.operators import MAX_ITEMS, MAX_TEXT, unknown
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    may_be_unset,
    plain,
)

_STRING_METHODS = {
    "endswith",
    "isdigit",
    "join",
    "lower",
    "removeprefix",
    "removesuffix",
    "replace",
    "rsplit",
    "rstrip",
    "lstrip",
    "split",
    "startswith",
    "strip",
    "upper",
}
_NON_MUTATING = {"count", "index", "keys", "values", "items", "get", "__call__"}


class DataMethods(PackageStub):
    """Models common methods. Any other that may mutate a container makes its contents unknown."""

    knows_the_job = False

    def __init__(self, heap: Heap) -> None:
        self._heap = heap

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        # Lightning's `hparams`, like many config classes, is a dictionary read by attribute.
        if isinstance(owner, Map) and name in owner.slots and not hasattr(dict, name):
            return owner.node(name)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if isinstance(owner, Scalar):
            return _string_method(owner, name, arguments)
        if isinstance(owner, UnknownNode) and owner.options and name not in _NON_MUTATING:
            for option in owner.options:
                if isinstance(option, Map | Seq):
                    self._heap.forget(option, owner)
        if not isinstance(owner, Map | Seq):
            return None
        if isinstance(owner, Map):
            result = self._dict_method(owner, name, arguments)
        else:
            result = self._list_method(owner, name, arguments)
        if result is None and name not in _NON_MUTATING:
            self._heap.forget(owner, UnknownNode(arguments.at))
        return result

    def _dict_method(self, owner: Map, name: str, arguments: Arguments) -> Node | None:
        at = arguments.at
        match name, arguments.positional:
            case "update", sources:
                for source in (*sources, arguments.keywords):
                    self._update(owner, source, at)
                return Scalar(None, at)
            case "copy", []:
                return Map(at, Slots(owner.slots.items()))
            case (("get" | "pop" | "setdefault"), [Scalar() as key, *rest]):
                entry, default = owner.get(key.value), rest[0] if rest else Scalar(None, at)
                node = entry.node if entry else default
                if entry and may_be_unset(entry) and isinstance(node, UnknownNode):
                    node = either([option or default for option in node.options], node.at)
                if name != "get":
                    kept = Entry(entry.at if entry else at, node)
                    self._heap.store(owner.slots, key.value, None if name == "pop" else kept)
                return node
            case (("keys" | "values" | "items"), []) if owner.exact:
                rows = [(Scalar(key, entry.at), entry.node) for key, entry in owner.entries()]
                if name == "items":
                    return Seq(at, [Seq(at, row, "tuple") for row in rows], "view")
                return Seq(at, [row[name == "values"] for row in rows], "view")
        return None

    def _update(self, owner: Map, source: Node, at: Location | None) -> None:
        if isinstance(source, UnknownNode) and source.options:
            possible = filter(None, source.options)
            self._heap.try_each(possible, lambda each: self._update(owner, each, at), source.at)
            return
        if unseen := source.node(MORE) if isinstance(source, Map) else source:
            self._heap.forget(owner, unknown(at, unseen))
        for key, entry in source.entries() if isinstance(source, Map) else ():
            if may_be_unset(entry) and isinstance(entry.node, UnknownNode):
                options = [option or owner.node(key) for option in entry.node.options]
                entry = Entry(entry.at, either(options, entry.node.at))
            self._heap.store(owner.slots, key, entry)

    def _list_method(self, owner: Seq, name: str, arguments: Arguments) -> Node | None:
        at, more = arguments.at, None
        match name, arguments.positional:
            case "copy", []:
                return Seq(at, owner.items, owner.kind, owner.node(MORE))
            case (("append" | "add"), [item]):
                items = [item]
            case "insert", [_, item]:
                # The list's items stay known, but their order does not.
                items, more = [item], Entry(at, UnknownNode(at))
            case "extend", [Seq() as source]:
                items, more = source.items, source.slots.get(MORE)
            case "extend", [source]:
                items, more = [], Entry(at, unknown(at, source))
            case _:
                return None
        if len(owner.slots) + len(items) > MAX_ITEMS:
            items, more = [], Entry(at, UnknownNode(at))
        for item in items:
            self._heap.store(owner.slots, len(owner.slots) - (MORE in owner.slots), Entry(at, item))
        if more:
            self._heap.store(owner.slots, MORE, more)
        return Scalar(None, at)


def _string_method(owner: Scalar, name: str, arguments: Arguments) -> Node | None:
    if not isinstance(owner.value, str) or name not in _STRING_METHODS:
        return None
    try:
        given = [tuple(v) if isinstance(v, list) else v for v in map(plain, arguments.positional)]
        if len(owner.value) * max((len(str(value)) for value in given), default=1) > 10 * MAX_TEXT:
            return None
        result = getattr(owner.value, name)(*given)
    except (ValueError, TypeError):
        return None
    if isinstance(result, list):
        return Seq(arguments.at, [Scalar(part, owner.at) for part in result[:MAX_ITEMS]])
    return Scalar(result, owner.at)
