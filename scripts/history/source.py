"""The Python source of one release, and what each name in it refers to."""

from __future__ import annotations

import ast
import re
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple


class Import(NamedTuple):
    """`from module import name`, or `import module` if `name` is None."""

    module: str
    name: str | None


class Definition(NamedTuple):
    """A class, a function or an assigned expression, and the module that has it."""

    module: str
    syntax: ast.AST

    @property
    def name(self) -> str:
        return getattr(self.syntax, "name", "")


class Module:
    """The names that a module binds at its top level, in any branch."""

    def __init__(self, name: str, text: bytes, is_package: bool) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.syntax = ast.parse(text)
        self._package = name if is_package else name.rpartition(".")[0]
        self.bindings: dict[str, Import | ast.AST] = {}
        self.stars: list[str] = []
        for statement in statements(self.syntax.body):
            self._bind(statement)
        # A lazy module replaces itself by an object that serves the names listed in its strings.
        self.is_lazy = b"_LazyModule(" in text and is_package
        self.lazy_names = {last(each) for each in strings(self.syntax)} if self.is_lazy else set()
        self.is_dynamic = "__getattr__" in self.bindings or bool(
            re.search(rb"globals\(\)(\[[^]]+\] =|\.update)", text)
        )

    def _bind(self, statement: ast.stmt) -> None:
        match statement:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                self.bindings[statement.name] = statement
            case ast.Import():
                for alias in statement.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    self.bindings[alias.asname or module] = Import(module, None)
            case ast.ImportFrom():
                module = self.absolute(statement)
                for alias in statement.names:
                    if alias.name != "*":
                        self.bindings.setdefault(
                            alias.asname or alias.name, Import(module, alias.name)
                        )
                    elif "dumm" in module:
                        # Placeholders for classes that are bound anyway, and their one helper.
                        self.bindings["requires_backends"] = Import(module, "requires_backends")
                    else:
                        self.stars.append(module)
            case ast.Assign() | ast.AnnAssign() if statement.value:
                for target in getattr(statement, "targets", None) or [statement.target]:
                    for name in getattr(target, "elts", [target]):
                        if isinstance(name, ast.Name):
                            self.bindings[name.id] = statement.value

    def absolute(self, statement: ast.ImportFrom) -> str:
        if not statement.level:
            return statement.module or ""
        parent = self._package.rsplit(".", statement.level - 1)[0]
        return f"{parent}.{statement.module}" if statement.module else parent


class Source:
    """The modules of one release. Files that `previous` has unchanged are not parsed again."""

    def __init__(self, package: str, archive: Path, previous: Source | None = None) -> None:
        self.package = package
        self._files: dict[str, tuple[bool, int, Callable[[], bytes]]] = {}
        for path, checksum, read in _members(archive):
            if path.startswith(f"{package}/") and path.endswith(".py"):
                name = path[:-3].removesuffix("/__init__").replace("/", ".")
                self._files[name] = path.endswith("/__init__.py"), checksum, read
        self._cache: dict[object, Any] = {}
        self._earlier = previous._cache if previous else {}

    @cached_property
    def modules(self) -> list[str]:
        return sorted(self._files)

    def is_package(self, name: str) -> bool:
        return self._files[name][0]

    def text(self, name: str) -> bytes:
        return self._files[name][2]()

    def cached(self, name: str, compute: Callable[[Source, str], Any]) -> Any:
        """Return `compute(self, name)`, which must depend on the module's own text alone."""
        key = compute, name, self._files[name][1]
        if key not in self._cache:
            self._cache[key] = self._earlier[key] if key in self._earlier else compute(self, name)
        return self._cache[key]

    def module(self, name: str) -> Module | None:
        return self.cached(name, Source._parse) if name in self._files else None

    def _parse(self, name: str) -> Module:
        return Module(name, self.text(name), self.is_package(name))

    def resolve(
        self, module: str, name: str, seen: tuple[str, ...] = ()
    ) -> Definition | str | None:
        """Follow a name to its definition. A module or another package's name gives a string."""
        dotted, parsed = f"{module}.{name}", self.module(module)
        if module.partition(".")[0] != self.package:
            return dotted
        binding = parsed.bindings.get(name) if parsed and dotted not in seen else None
        if isinstance(binding, Import):
            if binding.name is None:
                return binding.module
            return self.resolve(binding.module, binding.name, (*seen, dotted))
        if isinstance(binding, ast.Name) and binding.id != name:
            return self.resolve(module, binding.id, (*seen, dotted))
        if binding:
            return Definition(module, binding)
        if dotted in self._files:
            return dotted
        stars = parsed.stars if parsed and dotted not in seen and not parsed.is_lazy else []
        found = (self.resolve(s, name, (*seen, dotted)) for s in stars if s in self._files)
        return next(filter(None, found), None)

    def lookup(self, module: str, syntax: ast.AST) -> Definition | str | None:
        """Resolve an expression such as `name` or `module.name`."""
        if isinstance(syntax, ast.Name):
            return self.resolve(module, syntax.id)
        if isinstance(syntax, ast.Attribute):
            owner = self.lookup(module, syntax.value)
            return self.resolve(owner, syntax.attr) if isinstance(owner, str) else None
        return self.lookup(module, syntax.value) if isinstance(syntax, ast.Subscript) else None

    def lineage(self, cls: Definition) -> list[Definition | str]:
        """Return a class and its bases in order of lookup. Another package's class is a string."""
        assert isinstance(cls.syntax, ast.ClassDef)
        found: list[Definition | str] = []
        for syntax in cls.syntax.bases:
            base = self.lookup(cls.module, syntax)
            if isinstance(base, Definition) and is_class(base) and base != cls:
                found += self.lineage(base)
            else:
                found.append(base if isinstance(base, str) else ast.unparse(syntax))
        return [cls, *reversed(dict.fromkeys(reversed(found)))]


def is_class(found: object) -> bool:
    return isinstance(found, Definition) and isinstance(found.syntax, ast.ClassDef)


def statements(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield the statements of a block and of its branches, but not of its definitions."""
    for each in body:
        if isinstance(each, ast.If | ast.Try | ast.With | ast.For | ast.ExceptHandler):
            for part in ("body", "handlers", "orelse", "finalbody"):
                yield from statements(getattr(each, part, ()))
        elif isinstance(each, ast.stmt):
            yield each


def strings(syntax: ast.AST) -> list[str]:
    """Return the string literals that are names, dotted names or flags."""
    values = (each.value for each in ast.walk(syntax) if isinstance(each, ast.Constant))
    return [each for each in values if isinstance(each, str) and re.fullmatch(r"[\w.-]+", each)]


def last(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _as_lightning(text: bytes, separator: bytes) -> bytes:
    """Give the packages of `pytorch-lightning` the names that they have in `lightning`."""
    text = re.sub(rb"\bpytorch_lightning\b", b"lightning%spytorch" % separator, text)
    return re.sub(rb"\blightning_lite\b", b"lightning%sfabric" % separator, text)


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """Yield each file's path, its checksum and a function that reads it."""
    if archive.suffix == ".whl":
        wheel = zipfile.ZipFile(archive)
        for info in wheel.infolist():
            if archive.name.startswith("pytorch_lightning"):
                path = _as_lightning(info.filename.encode(), b"/").decode()
                yield path, info.CRC, partial(_as_lightning, wheel.read(info), b".")
            else:
                yield info.filename, info.CRC, partial(wheel.read, info)
        return
    with tarfile.open(archive) as sdist:
        for member in sdist:
            if member.name.endswith(".py") and member.isfile():
                data = sdist.extractfile(member).read()
                yield member.name.partition("/")[2], zlib.crc32(data), partial(bytes, data)
