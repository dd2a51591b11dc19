"""Read the keyword arguments of a class or function, and their defaults."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Iterator

from history.source import Definition, Source, is_class, last, statements, strings
from zdoctor.facts.history import ANY, COMPUTED, IGNORED, PACKAGES, REQUIRED, REST
from zdoctor.model.syntax import callee_name

Table = dict[str, object]
_OPERATORS = {ast.Mult: operator.mul, ast.Pow: operator.pow, ast.Add: operator.add}
_REPORTS = ("warn", "warning", "warning_once", "info", "len", "keys")


def literal(
    source: Source, module: str, syntax: ast.AST | None, local: dict | None = None
) -> object:
    """Return an expression's value if it is a constant, or else `COMPUTED`."""
    match syntax:
        case ast.Constant(value=bool() | int() | str() | None as value):
            return value
        case ast.Constant(value=float(value)) if math.isfinite(value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.BinOp() if type(syntax.op) in _OPERATORS:
            sides = [literal(source, module, side) for side in (syntax.left, syntax.right)]
            if all(isinstance(side, int | float) for side in sides):
                return _OPERATORS[type(syntax.op)](*sides)
        case ast.Call(func=ast.Name(id="int"), args=[ast.Constant(value=int() | float() as value)]):
            return int(value)
        case ast.Name() if syntax.id in (local or {}):
            return literal(source, module, local[syntax.id])
        case ast.Attribute() if is_class(owner := source.lookup(module, syntax.value)):
            return literal(source, owner.module, assignments(owner).get(syntax.attr))
        case ast.Name() | ast.Attribute():
            if isinstance(found := source.lookup(module, syntax), Definition):
                return literal(source, found.module, found.syntax)
    return COMPUTED


def assignments(cls: Definition) -> dict[str, ast.expr]:
    """Return the last value that a class body assigns to each name without an annotation."""
    lines = (line for line in statements(cls.syntax.body) if isinstance(line, ast.Assign))
    return {ast.unparse(line.targets[0]): line.value for line in lines}


def methods(cls: Definition | str) -> dict[str, ast.FunctionDef]:
    body = statements(cls.syntax.body) if isinstance(cls, Definition) else ()
    return {line.name: line for line in body if isinstance(line, ast.FunctionDef)}


def annotated(cls: Definition) -> Iterator[ast.AnnAssign]:
    for line in statements(cls.syntax.body):
        if isinstance(line, ast.AnnAssign) and "ClassVar" not in ast.unparse(line.annotation):
            yield line


def of_class(source: Source, lineage: list[Definition | str]) -> Table | None:
    """Return what the constructor accepts, or None if it is an unknown package's."""
    for index, cls in enumerate(lineage):
        if isinstance(cls, str):
            if cls.partition(".")[0] in PACKAGES:
                return {REST: _short(cls)}
        elif init := methods(cls).get("__init__"):
            table = of_function(source, Definition(cls.module, init), is_method=True)
            if table.get(REST) == "super":
                del table[REST]
                return {**(of_class(source, lineage[index + 1 :]) or {REST: ANY}), **table}
            return table
        elif _is_dataclass(cls):
            return _fields(source, source.lineage(cls))
    return None


def of_function(source: Source, function: Definition, is_method: bool = False) -> Table:
    """Return a function's keywords, with those that a decorator or its `**kwargs` takes."""
    module, syntax = function
    given = syntax.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    pairs = [*zip([*positional, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=True)]
    table: Table = {
        argument.arg: literal(source, module, default) if default else REQUIRED
        for argument, default in pairs[
            is_method and "staticmethod" not in map(callee_name, syntax.decorator_list) :
        ]
    }
    for decorator in syntax.decorator_list:
        if callee_name(decorator) == "deprecate_kwarg":
            table.setdefault(strings(decorator)[0], None)
    if given.kwarg:
        rest, taken = _use_of_kwargs(syntax, given.kwarg.arg)
        rest = ANY if rest == "super" and syntax.name != "__init__" else rest
        table = {**dict.fromkeys(taken), **table, REST: rest}
    return table


def _use_of_kwargs(function: ast.FunctionDef, name: str) -> tuple[str, list[str]]:
    """Return where the other keywords go, and the names that the function takes out of them."""
    parents = {child: each for each in ast.walk(function) for child in ast.iter_child_nodes(each)}
    uses, taken = set(), []
    for node in parents:
        if not (isinstance(node, ast.Name) and node.id == name):
            continue
        parent = parents[node]
        above = parents.get(parent)
        match parent, above:
            case ast.keyword(arg=None), ast.Call(func=ast.Attribute(attr="__init__")):
                uses.add("super")
            case ast.Attribute(attr="pop" | "get"), ast.Call(args=[ast.Constant(value=key), *_]):
                taken.append(key)
            case ast.Subscript(slice=ast.Constant(value=key)), _:
                taken.append(key)
            case ast.Compare(left=ast.Constant(value=key)), _:
                taken.append(key)
            case ast.If(), _:
                pass
            case _:
                while node in parents and not isinstance(node, ast.stmt):
                    node = parents[node]
                if not (isinstance(node, ast.Expr) and callee_name(node.value) in _REPORTS):
                    uses.add(ANY)
    return ANY if ANY in uses else "super" if uses else IGNORED, taken


def _is_dataclass(cls: Definition) -> bool:
    return any(callee_name(decorator) == "dataclass" for decorator in cls.syntax.decorator_list)


def _fields(source: Source, lineage: list[Definition | str]) -> Table:
    table: Table = {}
    for cls in reversed(lineage):
        if isinstance(cls, str):
            if cls.partition(".")[0] in PACKAGES and cls.endswith(("Arguments", "Config")):
                table[REST] = _short(cls)
            continue
        for line in annotated(cls) if _is_dataclass(cls) else ():
            name, value = ast.unparse(line.target), line.value
            options = {"default": value} if value else {}
            if isinstance(value, ast.Call) and callee_name(value) == "field":
                options = {keyword.arg: keyword.value for keyword in value.keywords}
            if literal(source, cls.module, options.get("init")) is False:
                table.pop(name, None)
            elif options.keys() & {"default", "default_factory"}:
                table[name] = literal(source, cls.module, options.get("default"), assignments(cls))
            elif name != "_":
                table[name] = REQUIRED
    return table


def _short(dotted: str) -> str:
    return f"{dotted.partition('.')[0]}.{last(dotted)}"
