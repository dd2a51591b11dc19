"""Describe the objects that a trainer was given, so that a probe can instantiate them again."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from zdoctor.frontends import read
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Class, External, Function, Instance, PathValue
from zdoctor.model.object_spec import Call, Defined, Imported, Missing, Parts
from zdoctor.parsers.tree import MORE, Map, Node, Scalar, Seq, UnknownNode, is_none, text_of

_MAX_DEPTH = 6
# Instantiating one of these would load the user's real model or data, or start a second job.
_HEAVY_SUFFIXES = (
    "Module",
    "Model",
    "Dataset",
    "DataLoader",
    "Trainer",
    "Tokenizer",
    "Accelerator",
)
_HARMLESS_FUNCTIONS = ("partial", "timedelta", "defaultdict", "deque", "getLogger")


def parts_of(
    trainer: Instance,
    callbacks: list[Node],
    interpreter: Interpreter,
    weights_only: Node | None = None,
) -> Parts:
    """Return the specs of the trainer's callbacks and of its strategy's keyword arguments."""
    scripts = {
        path
        for path, scope in interpreter.importer.modules.items()
        if text_of(scope.node("__name__")) == "__main__"
    }
    builder = _SpecBuilder(scripts)
    listed = [each for node in callbacks for each in _candidates(node)]
    specs = [builder.callback(each) for each in listed if not is_preflight(each)]
    strategy = trainer.node("strategy")
    options = (
        builder.keywords(strategy.arguments.keywords) if isinstance(strategy, Instance) else {}
    )
    loads = read.flag(read.data(weights_only)) if weights_only else None
    return Parts(trainer.name, trainer.externals[0], specs, options, loads)


def is_preflight(node: Node) -> bool:
    """Return whether a node is zdoctor's Preflight callback, which has no state or side effects."""
    cls = node.cls if isinstance(node, Instance) else node
    return isinstance(cls, External) and bool(re.fullmatch(r"zdoctor\.\w+\.Preflight", cls.name))


def _candidates(node: Node) -> list[Node]:
    """Return the callbacks that a node may stand for. A conditional one counts as present."""
    if not (isinstance(node, UnknownNode) and node.options):
        return [node]
    options = [option for option in node.options if option and not is_none(option)]
    if len(options) == 1 and isinstance(options[0], Seq):
        return options[0].items
    return options if len(options) == 1 else [node]


class _SpecBuilder:
    """Converts interpreter values to object specs. `scripts` are the files run as `__main__`."""

    def __init__(self, scripts: set[str]) -> None:
        self._scripts = scripts

    def callback(self, node: Node) -> Call | Missing:
        spec = self._spec(node, 0)
        if isinstance(spec, Imported | Defined):
            # Transformers also accepts a callback class in place of an instance.
            return Call(spec, [], {})
        return spec if isinstance(spec, Call | Missing) else Missing(read.unknown(node).needs)

    def keywords(self, given: Map, depth: int = 0) -> dict[str, Any]:
        found = {str(key): self._spec(entry.node, depth + 1) for key, entry in given.entries()}
        if more := given.node(MORE):
            found["further arguments"] = Missing(read.unknown(more).needs)
        return found

    def _spec(self, node: Node, depth: int) -> Any:
        if isinstance(node, Scalar):
            return Path(node.value) if isinstance(node, PathValue) else node.value
        if isinstance(node, External):
            return Imported(node.name)
        if isinstance(node, Class | Function) and node.at:
            is_local = node.is_local if isinstance(node, Class) else node.closure.parent is not None
            file, is_in_script = os.path.abspath(node.at.path), node.at.path in self._scripts
            is_top_level = not is_local and node.name != "<lambda>"
            return Defined(node.name, file, node.at.line, is_in_script, is_top_level)
        if depth < _MAX_DEPTH and isinstance(node, Map | Seq) and node.exact:
            items = {key: self._spec(entry.node, depth + 1) for key, entry in node.entries()}
            if isinstance(node, Map):
                return items
            return tuple(items.values()) if node.kind == "tuple" else [*items.values()]
        if (
            depth < _MAX_DEPTH
            and isinstance(node, Instance)
            and _is_safe_to_instantiate(node, is_argument=depth > 0)
        ):
            given = node.given or node.arguments
            positional = [self._spec(each, depth + 1) for each in given.positional]
            positional += [Missing(read.unknown(given.more).needs)] if given.more else []
            return Call(self._spec(node.cls, 0), positional, self.keywords(given.keywords, depth))
        return Missing(read.unknown(node).needs)


def _is_safe_to_instantiate(instance: Instance, is_argument: bool) -> bool:
    if is_argument and any(name.endswith(_HEAVY_SUFFIXES) for name in instance.externals):
        return False
    is_class = isinstance(instance.cls, Class) or instance.name[:1].isupper()
    return is_class or instance.name in _HARMLESS_FUNCTIONS
