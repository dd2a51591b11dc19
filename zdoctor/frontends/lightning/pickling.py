"""Finds the objects inside an interpreter value that `pickle` would reject.

This is the static counterpart of `zdoctor.instrument.pickle_check`, which pickles live objects.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from zdoctor.interpreter.python.objects import ITEMS, Bound, Class, Function, Instance, Scope
from zdoctor.model.setup import Unpicklable
from zdoctor.model.values import Known, Location, Unknown, Value
from zdoctor.parsers.tree import Entry, Map, Node, Seq, UnknownNode

_MAX_DEPTH = 8
_UNPICKLABLE = {
    "builtins.open": "an open file",
    "threading.Lock": "a lock",
    "threading.RLock": "a lock",
    "threading.Condition": "a lock",
    "threading.Event": "a threading.Event, which holds a lock",
    "threading.Thread": "a thread",
    "queue.Queue": "a queue, which holds a lock",
    "socket.socket": "a socket",
    "sqlite3.connect": "a database connection",
    "weakref.ref": "a weak reference",
    "concurrent.futures.ThreadPoolExecutor": "a thread pool",
}
# External classes that store their constructor arguments, which are then pickled with them.
_KEEP_ARGUMENTS = {
    "Compose",
    "DataLoader",
    "Lambda",
    "LambdaCallback",
    "LambdaLR",
    "ModuleDict",
    "ModuleList",
    "Sequential",
    "defaultdict",
    "deque",
    "partial",
}
# Base classes known to pickle an object as its attributes. Any other may customize pickling.
_PLAIN_BASES = ("abc.", "argparse.", "builtins.", "lightning", "pytorch_lightning", "torch.", "typ")
_PICKLE_METHODS = ("__getstate__", "__reduce__", "__reduce_ex__")


class Hit(NamedTuple):
    """An unpicklable object (`what`), created at `at` and stored in its container at `held_at`."""

    path: str
    what: str
    at: Location | None
    held_at: Location | None
    # Set if the object is present only under an unknown condition: what would decide that.
    needs: str | None


def unpicklables(
    root: Node, holder: str, path: str, at: Location | None
) -> list[Value[Unpicklable]]:
    """Return the unpicklable objects in `root`, in the form that a Setup stores."""
    return [
        Unknown(hit.needs)
        if hit.needs
        else Known(Unpicklable(holder, hit.path, hit.what, hit.at, hit.held_at, at))
        for hit in find_unpicklable(root, path)
    ]


def find_unpicklable(root: Node, path: str) -> Iterator[Hit]:
    """Yield each unpicklable object in `root`, with an attribute path that starts with `path`."""
    seen: set[Node] = set()

    def visit(node: Node, path: str, held_at: Location | None, depth: int) -> Iterator[Hit]:
        if node in seen or depth > _MAX_DEPTH:
            return
        seen.add(node)
        if what := _describe_unpicklable(node):
            yield Hit(path, what, node.at, held_at, None)
        elif isinstance(node, UnknownNode):
            found = [
                next(visit(o, path, held_at, depth + 1), None) if o else None for o in node.options
            ]
            for hit in [hit for hit in found if hit][:1]:
                yield hit if all(found) else hit._replace(needs=node.needs)
        else:
            for suffix, entry in _contents(node):
                yield from visit(entry.node, path + suffix, held_at or entry.at, depth + 1)

    return visit(root, path, None, 0)


def _describe_unpicklable(node: Node) -> str | None:
    """Return a phrase such as "a lambda" if `node` itself cannot be pickled, else None."""
    if isinstance(node, Function):
        if node.name == "<lambda>":
            return "a lambda"
        return f"the nested function {node.name}" if node.closure.in_function else None
    if isinstance(node, Scope):
        return "a Python module"
    if isinstance(node, Class) and node.is_local:
        return f"the class {node.name}, which is defined inside a function"
    if isinstance(node, Seq):
        return {"generator": "a generator", "view": "a view of a dictionary"}.get(node.kind)
    if isinstance(node, Instance) and not any(map(node.method, _PICKLE_METHODS[1:])):
        if isinstance(node.cls, Class) and node.cls.is_local:
            return f"an instance of {node.name}, a class defined inside a function"
        return _UNPICKLABLE.get(node.cls.name)
    return None


def _contents(node: Node) -> Iterator[tuple[str, Entry]]:
    """Yield each value that is pickled along with `node`, and the path suffix that reaches it."""
    if isinstance(node, Map | Seq):
        yield from ((f"[{key!r}]", entry) for key, entry in node.entries())
    elif isinstance(node, Bound):
        yield ".__self__", Entry(node.at, node.receiver)
    elif isinstance(node, Instance) and not any(map(node.method, _PICKLE_METHODS)):
        if isinstance(items := node.node(ITEMS), Seq):
            yield from ((f"[{index}]", entry) for index, entry in items.entries())
        elif node.cls.name.rpartition(".")[2] in _KEEP_ARGUMENTS and not isinstance(
            node.cls, Class
        ):
            yield from (("", Entry(node.at, argument)) for argument in node.arguments.positional)
            yield from ((f".{key}", entry) for key, entry in node.arguments.keywords.entries())
        if all(name.startswith(_PLAIN_BASES) for name in node.externals):
            # A LightningModule leaves its trainer out of its pickle.
            names = [
                key for key, _ in node.entries() if str(key).isidentifier() and key != "trainer"
            ]
            yield from ((f".{name}", node.slots[name]) for name in names)
