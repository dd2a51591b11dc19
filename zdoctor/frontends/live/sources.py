"""Converts the user's live classes and functions, by interpreting their source code."""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from zdoctor.frontends.live.locations import is_user_file, syntax_of
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Class, External, Function, Scope
from zdoctor.interpreter.python.statements import Frame
from zdoctor.model.syntax import last_name
from zdoctor.model.values import Location
from zdoctor.parsers.files import display_path
from zdoctor.parsers.tree import Entry, Node, UnknownNode

_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers", "trl", "deepspeed", "zdoctor")


def public_name(value: Any) -> str:
    """Return the shortest import path of `value`, such as `torch.nn.Linear`, which scripts use."""
    name, words = value.__name__, str(value.__module__).split(".")
    packages = (".".join(words[:count]) for count in range(1, len(words)))
    package = next((h for h in packages if _names_of(h).get(name) is value), value.__module__)
    return f"{package}.{name}"


def _names_of(module: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


def package_of(cls: Any) -> str:
    """Return the top-level package that defines `cls`."""
    return str(cls.__module__).partition(".")[0]


class Sources:
    """Defines live classes and functions in the interpreter, with their live globals in scope."""

    def __init__(self, program: Program, converter: Callable[[Any, Location], Node]) -> None:
        self._program, self._converter = program, converter
        self._converted: dict[int, Node] = {}
        # The globals of each definition. `fill` converts them once no conversion is in progress.
        self._unfilled: list[tuple[Scope, Mapping[str, Any], set[str]]] = []
        self._syntax: dict[Node, ast.ClassDef] = {}

    def register_file(self, path: str) -> None:
        """Add a file to those that the check has read."""
        self._program.interpreter.importer.modules.setdefault(path, Scope(path))

    def register_script(self, path: str) -> None:
        """Add a script whose statements run, but are not interpreted.

        For a name that they use, `Setup.uses` is then unknown rather than absent.
        """
        self.register_file(path)
        syntax = syntax_of(path, self._program.workspace.files)
        self._program.interpreter.usage.left_out[syntax] = Scope(path)

    def definition(self, value: Any) -> Node:
        """Return a class or function as a Node, which is External if its source is not read."""
        if id(value) not in self._converted:
            self._converted[id(value)] = External(public_name(value))
            converted = self._class(value) if isinstance(value, type) else self._function(value)
            self._converted[id(value)] = converted or self._converted[id(value)]
        return self._converted[id(value)]

    def attribute_locations(self, cls: Node) -> dict[str, Location]:
        """Return the location at which the class first assigns each attribute."""
        found: dict[str, Location] = {}
        for base in cls.mro if isinstance(cls, Class) else ():
            for node in ast.walk(self._syntax[base]) if base in self._syntax else ():
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and base.at:
                    at = Location(base.at.path, node.lineno, node.col_offset + 1)
                    found.setdefault(node.attr, at)
        return found

    def fill(self) -> None:
        """Convert the globals that the definitions so far refer to."""
        while self._unfilled:
            self._fill(*self._unfilled.pop())

    def _class(self, cls: type) -> Node | None:
        functions = [*_functions_of(cls)]
        files = [each.__code__.co_filename for each in functions]
        file = next(iter(files), None) or _names_of(cls.__module__).get("__file__") or "<none>"
        has_hooks = any("lightning" in package_of(base) for base in cls.__mro__[1:])
        is_read = is_user_file(file) or has_hooks
        if package_of(cls) in (*_FRAMEWORKS, *sys.stdlib_module_names) or not is_read:
            return None
        path = display_path(file)
        lines = [each.__code__.co_firstlineno for each in functions]
        candidates = [
            node
            for node in ast.walk(syntax_of(path, self._program.workspace.files))
            if isinstance(node, ast.ClassDef)
            and node.name == cls.__name__
            and all(node.lineno <= line <= (node.end_lineno or 0) for line in lines[:1])
        ]
        if not candidates and functions:
            return None
        empty = ast.parse("class _: pass").body[0]
        syntax: Any = copy.copy(candidates[-1] if candidates else empty)
        scope = self._scope(path, syntax, functions)
        # Use the live base classes instead of evaluating the expressions that named them.
        syntax.name, syntax.decorator_list, syntax.bases = cls.__name__, [], []
        for number, base in enumerate(each for each in cls.__bases__ if each is not object):
            scope.slots[f"<{number}>"] = Entry(None, self.definition(base))
            syntax.bases.append(ast.copy_location(ast.Name(f"<{number}>", ast.Load()), syntax))
        converted = self._define(scope, syntax)
        if isinstance(converted, Class) and converted.at:
            self._syntax[converted] = syntax
            for name, entry in converted.entries():
                if not isinstance(entry.node, Function | Class) and name in vars(cls):
                    node = self._converter(vars(cls)[str(name)], entry.at or converted.at)
                    converted.slots[name] = entry._replace(node=node)
        return converted

    def _function(self, function: Any) -> Node | None:
        function = inspect.unwrap(function)
        if not (inspect.isfunction(function) and is_user_file(function.__code__.co_filename)):
            return None
        path, line = display_path(function.__code__.co_filename), function.__code__.co_firstlineno
        for node in ast.walk(syntax_of(path, self._program.workspace.files)):
            if isinstance(node, ast.FunctionDef) and node.name == function.__name__:
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first == line:
                    return self._define(self._scope(path, node, [function]), node)
        return UnknownNode(Location(path, line))

    def _scope(self, path: str, syntax: ast.AST, functions: list[Any]) -> Scope:
        self.register_file(path)
        live = dict(functions[0].__globals__) if functions else {}
        for function in functions:
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                with contextlib.suppress(ValueError):
                    live[name] = cell.cell_contents
        scope = Scope(path)
        # Decorators and defaults are evaluated at definition time, so they cannot wait for `fill`.
        for node in ast.walk(syntax):
            if isinstance(node, ast.FunctionDef):
                self._fill(scope, live, _names_in(*node.decorator_list, node.args))
        self._unfilled.append((scope, live, _names_in(syntax)))
        return scope

    def _fill(self, scope: Scope, live: Mapping[str, Any], names: set[str]) -> None:
        for name in sorted(names & live.keys() - scope.slots.keys()):
            value = live[name]
            file = vars(value).get("__file__") if inspect.ismodule(value) else None
            if file and is_user_file(file):
                node: Node = Scope(display_path(file))
                assert isinstance(node, Scope)
                self._fill(node, vars(value), names - {name})
            else:
                node = self._converter(value, Location(scope.path))
            scope.slots[name] = Entry(None, node)

    def _define(self, scope: Scope, syntax: ast.ClassDef | ast.FunctionDef) -> Node:
        Frame(self._program.interpreter, scope).block([syntax])
        return scope.slots[syntax.name].node


def _names_in(*trees: ast.AST) -> set[str]:
    return {last_name(node) for tree in trees for node in ast.walk(tree)}


def _functions_of(cls: type) -> Iterator[Any]:
    """Yield the functions written in the class body, skipping generated ones like a dataclass's."""
    for member in vars(cls).values():
        if isinstance(member, property | staticmethod | classmethod):
            member = member.fget if isinstance(member, property) else member.__func__
        function = inspect.unwrap(member) if inspect.isfunction(member) else None
        is_written = inspect.isfunction(function) and function.__code__.co_filename != "<string>"
        if function and is_written and function.__qualname__.startswith(f"{cls.__qualname__}."):
            yield function
