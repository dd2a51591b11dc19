"""Finds the names in code that the interpreter did not reach, but that the real job may run.

That code is exception handlers, functions that were passed on without being called, and methods
that a framework calls, together with all that they refer to. Any other function that was never
called is dead code, and does not count.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache

from zdoctor.facts import facts
from zdoctor.interpreter.python.objects import Class, External, Function, Scope
from zdoctor.interpreter.python.usage import Usage, set_name
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

# A framework calls only the special methods of these subclasses, and those of `nn.Module`.
_PLAIN_BASES = (".Module", "Dataset", "Sampler", ".object", ".ABC", ".Generic", ".Protocol")


def unreached_names(usage: Usage) -> dict[str, Location]:
    """Return each name that such code uses, as `Usage.names` spells it, with its location."""
    return _Search(usage).names


class _Search:
    """Follows references from that code. A method is found by its name, in every class in use."""

    def __init__(self, usage: Usage) -> None:
        self.names: dict[str, Location] = {}
        self._pending = list(usage.left_out.items())
        self._interpreted = usage.interpreted
        self._seen: set[Node] = set()
        # The methods of the classes in use, by name, and the attribute names that code has read.
        self._methods: dict[str, list[Function]] = {}
        self._attributes = {name.rpartition(".")[2] for name in usage.names}
        for cls in usage.instantiated:
            self._add_class(cls)
        for node in usage.referenced:
            self._add(node)
        while self._pending:
            self._scan(*self._pending.pop())

    def _add(self, node: Node | None) -> None:
        if isinstance(node, Class):
            self._add_class(node)
        elif (
            isinstance(node, Function) and node not in self._seen and node not in self._interpreted
        ):
            self._seen.add(node)
            self._pending.append((node.syntax, node.closure))

    def _add_class(self, cls: Class) -> None:
        if cls in self._seen:
            return
        self._seen.add(cls)
        bases = [base for base in cls.mro if not isinstance(base, Class)]
        has_hooks = not all(getattr(base, "name", "").endswith(_PLAIN_BASES) for base in bases)
        for method in _methods(cls):
            self._methods.setdefault(method.name, []).append(method)
            if (
                has_hooks
                or method.name.startswith("__")
                or method.name in self._attributes
                or method.name in ("forward", *facts("torch")["module_attributes"])
            ):
                self._add(method)

    def _scan(self, root: ast.AST, scope: Scope) -> None:
        for syntax in _named_parts(root):
            for name in self._names_of(syntax, scope):
                self.names.setdefault(name, Location(scope.path, getattr(syntax, "lineno", 1)))

    def _names_of(self, syntax: ast.AST, scope: Scope) -> Iterator[str]:
        match syntax:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield set_name(syntax.attr, False)
            case ast.Subscript(ctx=ast.Store() | ast.Del(), slice=ast.Constant(value=str(key))):
                yield set_name(key, False)
            case ast.keyword(arg=str(key)):
                value = getattr(syntax.value, "value", True)
                yield set_name(key, value is None or value is False)
            case ast.ImportFrom():
                yield from (f"{syntax.module}.{alias.name}" for alias in syntax.names)
            case ast.Name() | ast.Attribute():
                node = _resolve(syntax, scope)
                self._add(node)
                if isinstance(node, External):
                    yield node.name
                elif isinstance(syntax, ast.Attribute):
                    self._attributes.add(syntax.attr)
                    for method in self._methods.get(syntax.attr, ()):
                        self._add(method)
                    yield syntax.attr


@lru_cache(maxsize=20_000)
def _named_parts(root: ast.AST) -> list[ast.AST]:
    """Return the syntax under `root` that has a name, keeping one of each variable's reads."""
    kinds = (ast.Name, ast.Attribute, ast.Subscript, ast.keyword, ast.ImportFrom)
    parts = (part for part in ast.walk(root) if isinstance(part, kinds))
    return list({getattr(part, "id", part): part for part in parts}.values())


def _methods(cls: Class) -> Iterator[Function]:
    for base in cls.mro:
        for _, entry in base.entries() if isinstance(base, Class) else ():
            if isinstance(entry.node, Function):
                yield entry.node.wraps or entry.node


def _resolve(syntax: ast.expr, scope: Scope) -> Node | None:
    """Return what a dotted name refers to in the enclosing scopes, if anything."""
    if isinstance(syntax, ast.Name):
        return next((s.slots[syntax.id].node for s in scope.chain() if syntax.id in s.slots), None)
    if not isinstance(syntax, ast.Attribute):
        return None
    owner = _resolve(syntax.value, scope)
    if isinstance(owner, External):
        return External(f"{owner.name}.{syntax.attr}")
    return owner.node(syntax.attr) if isinstance(owner, Scope) else None
