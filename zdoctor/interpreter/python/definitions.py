"""Interprets the statements that only bind names: imports, `def`, `class` and `global`."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from zdoctor.interpreter.python.objects import Arguments, Class, External, Function, Instance, Scope
from zdoctor.model.syntax import callee_name
from zdoctor.parsers.tree import Entry, Node

if TYPE_CHECKING:
    from zdoctor.interpreter.python.statements import Frame

# Decorators that do not change the arguments which a function receives.
_TRANSPARENT = ("builtins.", "functools.", "typing", "abc.", "torch.", "lightning", "pytorch_")


def define(frame: Frame, syntax: ast.stmt) -> None:
    """Interpret an import, definition, `global` or `nonlocal`. Ignore any other statement."""
    at, importer = frame.at(syntax), frame.interpreter.importer
    match syntax:
        case ast.Import():
            for alias in syntax.names:
                module, top = importer.module(alias.name, at), alias.name.partition(".")[0]
                node = module if alias.asname else importer.module(top, at)
                frame.bind_name(alias.asname or top, Entry(at, node))
        case ast.ImportFrom():
            module = importer.module(syntax.module or "", at, syntax.level)
            for alias in syntax.names:
                if alias.name == "*":
                    _import_all(frame, module)
                else:
                    node = frame.interpreter.attribute(module, alias.name, at)
                    frame.bind_name(alias.asname or alias.name, Entry(at, node))
        case ast.FunctionDef():
            # `@name.setter` must not replace the property's getter.
            if not any(getattr(d, "attr", "") == "setter" for d in syntax.decorator_list):
                frame.bind_name(syntax.name, Entry(at, _function(frame, syntax)))
        case ast.ClassDef():
            frame.bind_name(syntax.name, Entry(at, _class(frame, syntax)))
        case ast.Global() | ast.Nonlocal():
            outer = list(frame.scope.chain())[1:]
            for name in syntax.names if outer else ():
                nearest = next((scope for scope in outer if name in scope.slots), outer[-1])
                frame.scope.outer_names[name] = outer[-1] if type(syntax) is ast.Global else nearest


def _import_all(frame: Frame, module: Node) -> None:
    if isinstance(module, External):
        frame.scope.star_imports.append(module.name)
    elif isinstance(module, Scope):
        for name, entry in module.entries():
            if not str(name).startswith("_"):
                frame.bind_name(str(name), entry)


def _function(frame: Frame, syntax: ast.FunctionDef) -> Node:
    function = frame.function(syntax)
    result: Node = function
    for decorator in reversed(syntax.decorator_list):
        node = frame.value(decorator)
        named = node.cls if isinstance(node, Instance) else node
        name = named.name if isinstance(named, External) else ""
        if isinstance(result, Function) and (decorated := _decorated(frame, node, result)):
            result = decorated
        else:
            is_transparent = name.startswith(_TRANSPARENT)
            if not is_transparent:
                frame.usage.referenced[function] = None
            function.decorators.add(name.rpartition(".")[2] if is_transparent else "unknown")
            if isinstance(result, Function):
                result.decorators |= function.decorators
    return result


def _decorated(frame: Frame, decorator: Node, function: Function) -> Node | None:
    """Apply a decorator. Return None if its result is not known."""
    if not isinstance(decorator, Function):
        return frame.interpreter.answer("decorate", decorator, function)
    decorated = frame.interpreter.call(decorator, Arguments(function.at, [function]))
    if (
        isinstance(decorated, Function)
        and decorated is not function
        and decorated.closure.in_function
    ):
        decorated.wraps = function.wraps or function
    return decorated if isinstance(decorated, Function) else None


def _class(frame: Frame, syntax: ast.ClassDef) -> Class:
    body = Scope(frame.scope.path, frame.scope.enclosing(), frame.scope.in_function)
    body.is_class_body = True
    referenced = frame.usage.referenced
    before, bases = len(referenced), [frame.value(base) for base in syntax.bases]
    # Deriving from a class does not run any of its methods.
    while len(referenced) > before:
        referenced.popitem()
    cls = Class(syntax.name, bases, body, frame.at(syntax))
    type(frame)(frame.interpreter, body).block(syntax.body)
    for _, entry in body.entries():
        if isinstance(entry.node, Function) and entry.node.owner is None:
            entry.node.owner = (entry.node.wraps or entry.node).owner = cls
    for line in syntax.body:
        if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
            cls.annotations[line.target.id] = line.annotation
    cls.is_dataclass = any("dataclass" in callee_name(d) for d in syntax.decorator_list)
    cls.is_dataclass |= any(callee_name(base) == "NamedTuple" for base in syntax.bases)
    if syntax.decorator_list and not cls.is_dataclass:
        referenced[cls] = None
    return cls
