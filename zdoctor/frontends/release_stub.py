"""Check a program's imports and keyword arguments against the releases that the job uses."""

from __future__ import annotations

import ast
from functools import lru_cache

from zdoctor.facts import facts, history
from zdoctor.frontends import signatures
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import Arguments, Class, External, Instance, PackageStub
from zdoctor.interpreter.python.taint import tainted
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node, UnknownNode

# A marker keyword, set on arguments whose names need no validation.
PARSED = "<parsed>"
# The taint of a value that tells which version is installed.
_VERSION = "version"
_READS_VERSION = ("metadata.version", "inspect.signature", "get_distribution", "argspec")
# The classes whose methods are known by release.
_WITH_METHODS = ("Trainer", "Accelerator", "Fabric")
# The torch class that each of these passes its other keywords to.
_PASSED_ON = {"DDPStrategy": "ddp_arguments", "FSDPStrategy": "fsdp_arguments"}


class ReleaseStub(PackageStub):
    """Watches every use of the packages in `history.PACKAGES`."""

    def __init__(self, program: Program) -> None:
        self._program, self._workspace = program, program.workspace

    def imported(self, name: str, at: Location | None) -> None:
        """Check an import statement's module, and each package above it."""
        self._check_import(name, at, is_statement=True)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if not isinstance(owner, External):
            return None
        if name == "__version__":
            return tainted(UnknownNode(at), _VERSION)
        self._check_import(f"{owner.name}.{name}", at, is_statement=False)
        return None

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if name.endswith(_READS_VERSION):
            return tainted(UnknownNode(arguments.at), _VERSION)
        owner, _, last = name.rpartition(".")
        if owner.endswith(_WITH_METHODS):
            self._check_method(owner, last, arguments.at)
        self._check(name, arguments)
        return None

    def constructed(self, instance: Instance) -> None:
        """Check what a subclass passes to its framework's constructor."""
        if isinstance(cls := instance.cls, Class) and instance.externals:
            fields = [name for base in cls.mro if isinstance(base, Class) for name in base.fields]
            self._check(instance.externals[0], instance.arguments, own_keys=fields)

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if isinstance(owner, Instance) and (externals := owner.externals):
            self._check(externals[0], arguments, method=name)
            if not externals[1:] and externals[0].endswith(_WITH_METHODS):
                self._check_method(externals[0], name, arguments.at)
        return None

    def _check_method(self, cls: str, name: str, at: Location | None) -> None:
        """Record a call of a method that the class has in other releases only."""
        table = f"{history.table_name(cls)} methods"
        if name in history.keys_of_any_release(table):
            release = self._workspace.version_of(history.package_of(cls), at)
            if gap := history.gap(table, name, release.version):
                dotted = f"{cls.rpartition('.')[2]}.{name}"
                details = {"dotted": dotted, "gap": gap, "release": release, "is_call": True}
                self._program.record("import", dotted, at, None, **details)

    def _check_import(self, name: str, at: Location | None, is_statement: bool) -> None:
        """Record the outermost part of a dotted name that the job's release lacks."""
        package, parts = history.package_of(name), name.split(".")
        if package not in history.PACKAGES or at is None:
            return
        prefixes = (".".join(parts[:end]) for end in range(2, len(parts) + 1))
        for dotted in filter(history.comes_or_goes, prefixes):
            release = self._workspace.version_of(package, at)
            if gap := history.missing(dotted, release.version):
                # An attribute of a missing module is not a second fault.
                if is_statement or dotted == name:
                    details = {"dotted": history.canonical(dotted), "gap": gap, "release": release}
                    self._program.record("import", dotted, at, None, **details)
                return

    def _check(
        self, dotted: str, arguments: Arguments, method: str = "", own_keys: list[str] | None = None
    ) -> None:
        given, at = arguments.keywords, arguments.at
        if not given.slots or PARSED in given.slots:
            return
        # This one is checked at `fit`, once it is known whether a config's class was only assumed.
        if history.table_name(dotted) == "lightning.pytorch.Trainer" and not method:
            return
        if not (signature := signatures.find(dotted, self._workspace, at, method)):
            return
        name = f"{dotted.rpartition('.')[2]}.{method}".rstrip(".")
        own_keys = [
            *(own_keys or ()),
            *(facts("torch")[_PASSED_ON[name]] if name in _PASSED_ON else ()),
        ]
        consumer = signatures.consumer_of(name, [signature], own_keys)
        found = [*consumer.faults(given, self._workspace)]
        if found and not self._adapts_to_version(at):
            signatures.add_faults(found, self._workspace.faults)

    def _adapts_to_version(self, at: Location | None) -> bool:
        """Return whether the call is under a test of a version, or falls back on a TypeError."""
        if any(_VERSION in guard.marks for guard in self._program.interpreter.context.guards):
            return True
        if at is None or at.path not in self._program.interpreter.importer.modules:
            return False
        return any(at.line in lines for lines in _fallbacks(self._workspace.files.python(at.path)))


@lru_cache(maxsize=64)
def _fallbacks(module: ast.Module) -> list[range]:
    """Return the lines of each `try` block that handles a TypeError."""
    return [
        range(block.lineno, block.handlers[0].lineno)
        for block in ast.walk(module)
        if isinstance(block, ast.Try)
        and any(each.type and "TypeError" in ast.unparse(each.type) for each in block.handlers)
    ]
