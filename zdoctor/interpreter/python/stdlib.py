"""A stub for the standard library's paths, environment, copies and config file loading."""

from __future__ import annotations

import os
from collections.abc import Callable

from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import (
    Arguments,
    External,
    Function,
    Instance,
    Member,
    PackageStub,
    PathValue,
)
from zdoctor.interpreter.python.operators import MAX_TEXT, unknown
from zdoctor.interpreter.python.taint import NONDETERMINISTIC, UnknownIterable, tainted
from zdoctor.interpreter.python.usage import ANY_VARIABLE
from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    Container,
    Entry,
    Map,
    Node,
    Scalar,
    Seq,
    Slots,
    UnknownNode,
    is_none,
    text_of,
)

# Takes a path and a parser dialect, and returns the file's parsed contents.
Loader = Callable[[Node, str], Node]
_LOADERS = {
    "json.load": "json",
    "json.loads": "json",
    "yaml.load": "pyyaml",
    "yaml.full_load": "pyyaml",
    "yaml.safe_load": "pyyaml",
}
_PATH_FUNCTIONS: dict[str, Callable[..., str]] = {
    "os.fspath": str,
    "os.path.abspath": os.path.normpath,
    "os.path.dirname": os.path.dirname,
    "os.path.join": os.path.join,
    "os.path.realpath": os.path.normpath,
    "pathlib.Path": os.path.join,
}
_CLI_RUNNERS = {"absl.app.run", "typer.run"}
_NONDETERMINISTIC = {
    "datetime.datetime.now",
    "time.strftime",
    "time.time",
    "uuid.uuid1",
    "uuid.uuid4",
}
_PLAIN_MAPS = {"collections.OrderedDict", "easydict.EasyDict"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}


class StandardLibrary(PackageStub):
    """Models `os`, `pathlib`, `copy`, JSON and YAML loading, and runners such as `typer.run`."""

    knows_the_job = False

    def __init__(self, interpreter: Interpreter, load: Loader, written: set[str]) -> None:
        """`written` collects the base names of the files that the program writes."""
        self._interpreter, self._environment = interpreter, interpreter.importer.environment
        self._load, self._written = load, written

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if isinstance(owner, External) and (owner.name, name) == ("os", "environ"):
            return self._interpreter.importer.read_environment(at)
        if isinstance(owner, PathValue) and name == "parent":
            return PathValue(os.path.dirname(owner.value), at)
        if isinstance(owner, PathValue) and name == "parents":
            folders = [os.path.dirname(owner.value)]
            while folders[-1] != os.path.dirname(folders[-1]) and len(folders) < 50:
                folders.append(os.path.dirname(folders[-1]))
            return Seq(at, [PathValue(folder, at) for folder in folders])
        return None

    def call(self, name: str, arguments: Arguments) -> Node | None:
        at, first = arguments.at, next(iter(arguments.positional), None)
        if name in _PATH_FUNCTIONS:
            return _path(name, arguments)
        if name.endswith(".tqdm") and first:
            first = self._interpreter.iterable(first, at)
            item = first.item if isinstance(first, UnknownIterable) else unknown(at, first)
            return UnknownIterable(item, first, at)
        if name in _CLI_RUNNERS and isinstance(first, Function) and first.at:
            needs = f"the command-line arguments passed to {first.name}() at {first.at}"
            return self._interpreter.call(first, Arguments.unseen(first.at, needs))
        if name == "dataclasses.asdict" and isinstance(first, Instance):
            return Map(at, Slots(first.slots.items()))
        if name in _NONDETERMINISTIC:
            return tainted(UnknownNode(at), NONDETERMINISTIC)
        if name == "os.getenv":
            environment = self._interpreter.importer.read_environment(at)
            return self._interpreter.call(Member(environment, "get", at), arguments)
        if name in _PLAIN_MAPS:
            return self._interpreter.call(External("builtins.dict"), arguments)
        if name in ("copy.copy", "copy.deepcopy") and first:
            return self._copy(first, 8 if name == "copy.deepcopy" else 1)
        if name in _LOADERS and isinstance(first, Instance) and first.name in ("open", "read"):
            return self._load(first.arguments.node("file", 0) or UnknownNode(at), _LOADERS[name])
        return None

    def constructed(self, instance: Instance) -> None:
        arguments = instance.arguments
        if instance.cls.name in _NAMESPACES:
            instance.slots.update(arguments.keywords.slots)
        mode = text_of(arguments.node("mode", 1)) or "r"
        if instance.cls.name == "builtins.open" and mode[0] != "r":
            self._record_write(arguments.node("file", 0))

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at = arguments.at
        if owner is self._environment:
            self._record_change(name, arguments)
            return self._unset_variable(name, arguments)
        if isinstance(owner, Instance) and (owner.cls.name, name) == ("builtins.open", "read"):
            return self._interpreter.call(External("io.read"), owner.arguments)
        if isinstance(owner, Instance) and (owner.name, name) == ("partial", "__call__"):
            function, *first = owner.arguments.positional or [UnknownNode(at)]
            keywords = Slots([*owner.arguments.keywords.slots.items()])
            keywords.update(arguments.keywords.slots)
            joined = Arguments(at, first + arguments.positional, Map(at, keywords), arguments.more)
            return self._interpreter.call(function, joined) if function is not owner else None
        if not isinstance(owner, PathValue):
            return None
        with_path = Arguments(at, [owner, *arguments.positional], arguments.keywords)
        if name in ("resolve", "absolute", "as_posix"):
            return owner
        if name == "with_name":
            with_path.positional[0] = PathValue(os.path.dirname(owner.value), at)
        if name == "write_text":
            self._record_write(owner)
        same_as = {
            "joinpath": "pathlib.Path",
            "with_name": "pathlib.Path",
            "open": "builtins.open",
            "read_text": "io.read",
        }
        return (
            self._interpreter.call(External(same_as[name]), with_path) if name in same_as else None
        )

    def _record_change(self, method: str, arguments: Arguments) -> None:
        """Record the variables that a method of `os.environ` sets or removes."""
        names: list[object] = [text_of(arguments.node("key", 0))] * (
            method in ("pop", "setdefault")
        )
        for given in (*arguments.positional, arguments.keywords) if method == "update" else ():
            names += given.slots if isinstance(given, Map) else [None]
        for name in names:
            self._interpreter.usage.set(
                self._environment,
                name if isinstance(name, str) else ANY_VARIABLE,
                None,
                arguments.at,
            )

    def _unset_variable(self, method: str, arguments: Arguments) -> Node | None:
        """Return the caller's default for an environment variable that is known to be unset.

        Such a variable is stored as None, because a missing key would mean "unknown".
        """
        name, default = text_of(arguments.node("key", 0)), arguments.node("default", 1)
        if not (default and name in self._environment.slots):
            return None
        if not is_none(self._environment.node(name)):
            return None
        if method == "setdefault":
            self._interpreter.heap.store(
                self._environment.slots, name, Entry(arguments.at, default)
            )
        return default

    def _record_write(self, path: Node | None) -> None:
        self._interpreter.importer.depends_on_job()
        self._written.add(os.path.basename(text_of(path) or ""))

    def _copy(self, node: Node, depth: int) -> Node:
        self._interpreter.tick()
        copy: Container
        if isinstance(node, UnknownNode) or (depth == 0 and isinstance(node, Map | Seq)):
            return unknown(node.at, node) if depth else node
        if isinstance(node, Map):
            copy = Map(node.at)
            copy.duplicates = node.duplicates
        elif isinstance(node, Seq):
            copy = Seq(node.at, kind=node.kind)
        elif isinstance(node, Instance) and depth:
            copy = Instance(node.cls, node.at)
            positional = [self._copy(item, depth - 1) for item in node.arguments.positional]
            copy.arguments = Arguments(node.arguments.at, positional, node.arguments.keywords)
        else:
            return node
        for key, entry in node.slots.items():
            copy.slots[key] = Entry(entry.at, self._copy(entry.node, depth - 1))
        return copy


def _path(name: str, arguments: Arguments) -> Node:
    parts = [text_of(node) for node in arguments.positional]
    if None in parts or sum(len(part or "") for part in parts) > MAX_TEXT:
        return unknown(arguments.at, *arguments.positional)
    try:
        path = _PATH_FUNCTIONS[name](*parts)
    except TypeError:
        return UnknownNode(arguments.at)
    return (PathValue if name == "pathlib.Path" else Scalar)(path, arguments.at)
