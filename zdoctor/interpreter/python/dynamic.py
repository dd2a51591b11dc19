"""A stub for code that is chosen at run time: `exec`, `globals()` and `import_module`."""

from __future__ import annotations

from collections.abc import Callable

from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.literals import literal
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub, Scope
from zdoctor.interpreter.python.operators import unknown
from zdoctor.parsers.tree import (
    Entry,
    Map,
    Node,
    Scalar,
    UnknownNode,
    Unparsable,
    text_of,
)

_MAX_NESTED_FILES = 4


class Variables(Map):
    """The result of `globals()`: a live view of a module's variables."""


class DynamicCode(PackageStub):
    """Interprets a file that the program executes, such as a Python config, and dynamic imports."""

    knows_the_job = False

    def __init__(self, interpreter: Interpreter, locate: Callable[[Node], object]) -> None:
        """`locate` returns the path of the file that a value names, or anything else if unknown."""
        self._interpreter, self._locate = interpreter, locate
        self._depth = 0

    def call(self, name: str, arguments: Arguments) -> Node | None:
        at, first = arguments.at, next(iter(arguments.positional), None)
        module = self._interpreter.importer.modules.get(at.path) if at else None
        if name == "builtins.globals" and module:
            return Variables(at, module.slots)
        if name == "builtins.exec" and module and first:
            namespace = arguments.node("globals", 1)
            # Inside a function, `exec` cannot change a variable unless it is given the globals.
            if isinstance(namespace, Variables) or not (namespace or self._interpreter.frames):
                self._execute(first, module)
            elif isinstance(namespace, Map):
                self._interpreter.heap.forget(namespace, UnknownNode(at))
            return Scalar(None, at)
        if name == "ast.literal_eval" and first:
            # Text that is no literal raises, and scripts then use it as it is.
            return literal(first) or (first if text_of(first) is not None else unknown(at, first))
        # Given a `fromlist`, `__import__` also returns the innermost module.
        is_import = name == "builtins.__import__" and arguments.node("fromlist", 3)
        if (is_import or name == "importlib.import_module") and at and (dotted := text_of(first)):
            return self._interpreter.importer.module(dotted, at) if dotted[0] != "." else None
        return None

    def _execute(self, source: Node, module: Scope) -> None:
        is_file = isinstance(source, Instance) and source.cls.name == "io.read"
        name = (
            source.arguments.node("file", 0) if is_file and isinstance(source, Instance) else None
        )
        path = self._locate(name) if name and self._depth < _MAX_NESTED_FILES else None
        if isinstance(path, str):
            self._depth += 1
            try:
                return self._interpreter.importer.execute(path, module)
            except Unparsable as error:
                self._interpreter.importer.unparsable.append(error)
            finally:
                self._depth -= 1
        needs = f"the code that is executed at {source.at}, which may change any setting"
        for key, entry in module.entries():
            if isinstance(entry.node, Scalar) and not str(key).startswith("__"):
                replaced = Entry(entry.at, UnknownNode(source.at, needs))
                self._interpreter.heap.store(module.slots, key, replaced)
        return None
