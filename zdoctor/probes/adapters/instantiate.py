"""Build the user's objects from their specs, without running the user's training script.

Only the imports, definitions and constants that an object needs are executed from a script.
"""

from __future__ import annotations

import ast
import functools
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from zdoctor.model.object_spec import Call, Defined, Imported, Missing
from zdoctor.model.syntax import callee_name

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.Lambda)
# What a script's constants may call. Anything else could parse flags, load data or train.
_HARMLESS_CALLS = {
    *("getLogger", "get_logger", "Path", "partial", "namedtuple", "TypeVar", "compile", "Lock"),
    *("defaultdict", "dict", "list", "set", "frozenset", "tuple", "int", "float", "str", "range"),
    *("getenv", "get", "join", "dirname", "abspath", "resolve"),
}


class Incomplete(Exception):
    """The spec depends on a value that only the real job has."""


def build(spec: Any, redirect_path: Callable[[Any], Any] = lambda value: value) -> Any:
    """Return the object that `spec` describes.

    `redirect_path` may replace each string or path. A keyword argument that is `Missing` is not
    passed.
    """
    if isinstance(spec, Missing):
        raise Incomplete(f"it needs {spec.needs}")
    if isinstance(spec, Imported):
        return pkgutil.resolve_name(spec.name)
    if isinstance(spec, Defined):
        return _load_definition(spec)
    if isinstance(spec, Call):
        keywords = {k: v for k, v in spec.keywords.items() if not isinstance(v, Missing)}
        return build(spec.callee)(
            *build(spec.positional, redirect_path), **build(keywords, redirect_path)
        )
    if isinstance(spec, dict):
        return {key: build(value, redirect_path) for key, value in spec.items()}
    if isinstance(spec, list | tuple):
        return type(spec)(build(item, redirect_path) for item in spec)
    return redirect_path(spec) if isinstance(spec, str | Path) else spec


@functools.cache
def _load_definition(definition: Defined) -> Any:
    """Return a class, function or lambda that is defined in the user's files."""
    if definition.is_top_level and not definition.is_in_script:
        return getattr(_import_file(definition.file), definition.name)
    script = _script(definition.file)
    nodes = (each for each in ast.walk(script.tree) if isinstance(each, _DEFINITIONS))
    candidates = [each for each in nodes if getattr(each, "name", "<lambda>") == definition.name]
    node = min(candidates, key=lambda each: abs(each.lineno - definition.line))
    if definition.is_top_level:
        script.define(definition.name)
        return getattr(script.module, definition.name)
    for name in _names_read(node) if definition.is_in_script else ():
        script.define(name)
    # Define a nested object in a copy of the scope, so pickle cannot find it, as in the real job.
    scope = dict(vars(script.module if definition.is_in_script else _import_file(definition.file)))
    if isinstance(node, ast.Lambda):
        return eval(compile(ast.Expression(node), definition.file, "eval"), scope)
    exec(compile(ast.Module([node], []), definition.file, "exec"), scope)
    return scope[definition.name]


def _import_file(file: str) -> ModuleType:
    """Import `file` under the module name that the real job would give it."""
    path = Path(file).with_suffix("")
    parts = [*path.parts[: -1 if path.name == "__init__" else None]]
    roots = [len(Path(each).parts) for each in sys.path if each and path.is_relative_to(each)]
    first = len(parts) - 1
    while Path(*parts[:first], "__init__.py").exists():
        first -= 1
    # A package without `__init__.py` is named relative to the nearest entry of `sys.path`.
    first = max((root for root in roots if root <= first), default=first)
    sys.path.append(str(Path(*parts[:first])))
    return importlib.import_module(".".join(parts[first:]))


class _Script:
    """A script whose top-level statements are executed only on demand."""

    def __init__(self, file: str) -> None:
        self.tree, self._file = ast.parse(Path(file).read_bytes(), file), file
        self.module = ModuleType(f"{Path(file).stem}_script")
        self.module.__file__ = file
        sys.modules[self.module.__name__] = self.module
        sys.path.append(os.path.dirname(file))
        self._done: set[ast.stmt] = set()

    def define(self, name: str) -> None:
        """Execute the statements that bind `name`, and their dependencies, in file order."""
        statements = [*_top_level(self.tree.body)]
        needed, names = {each for each in statements if _is_always_needed(each)}, [name]
        for each in names:
            for statement in statements:
                if statement not in needed and each in _names_bound(statement):
                    needed.add(statement)
                    names += _names_read(statement)
        flags = 0
        for statement in (each for each in statements if each in needed):
            code = compile(ast.Module([statement], []), self._file, "exec", flags, True)
            flags |= code.co_flags
            if statement not in self._done:
                self._done.add(statement)
                exec(code, vars(self.module))


_script = functools.cache(_Script)


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the top-level statements that are safe to execute, looking inside compound ones."""
    for statement in body:
        inner = [each for each in ast.walk(statement) if isinstance(each, ast.stmt)]
        callees = {callee_name(each) for each in ast.walk(statement) if isinstance(each, ast.Call)}
        if isinstance(statement, _DEFINITIONS) or callees <= _HARMLESS_CALLS:
            yield statement
        elif len(inner) > 1:
            yield from _top_level(getattr(statement, "body", []))


def _is_always_needed(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (
        statement.module == "__future__" or statement.names[0].name == "*"
    )


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    names = set()
    for each in ast.walk(statement):
        if isinstance(each, ast.alias):
            names.add(each.asname or each.name.partition(".")[0])
        elif isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            names.add(each.id)
    return names


def _names_read(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
