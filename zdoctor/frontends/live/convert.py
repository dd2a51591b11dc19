"""Converts live Python objects to interpreter values, without modifying them."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from zdoctor.frontends.live.locations import Locator, defined_at
from zdoctor.frontends.live.sources import Sources, package_of, public_name
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.objects import (
    ITEMS,
    Arguments,
    Class,
    External,
    Instance,
    PathValue,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import MORE, Entry, Map, Node, Scalar, Seq, Slots, UnknownNode

_NodeT = TypeVar("_NodeT", bound=Node)
_MAX_DEPTH = 12
_MAX_ITEMS = 200
_MAX_OBJECTS = 20_000
# Attributes that torch or Lightning set for their own bookkeeping.
_FRAMEWORK_ATTRIBUTES = (
    "_trainer",
    "trainer",
    "_hparams",
    "_hparams_initial",
    "_modules",
    "_parameters",
)


def is_a(value: Any, *names: str) -> bool:
    """Like `isinstance`, but by class name, so that no framework has to be imported."""
    return any(base.__name__ in names for base in type(value).__mro__)


def is_torch(value: Any, name: str) -> bool:
    """Return whether `value` is an instance of the torch class `name`."""
    return any(b.__name__ == name and package_of(b) == "torch" for b in type(value).__mro__)


class LiveConverter:
    """Converts each live object once, so shared and cyclic references are preserved."""

    def __init__(self, program: Program, locator: Locator) -> None:
        self._interpreter, self.locator = program.interpreter, locator
        self.sources = Sources(program, lambda value, at: self._node(value, at, _MAX_DEPTH // 2))
        # Keyed by id(). Holding each value keeps its id from being reused.
        self._converted: dict[int, tuple[Any, Node]] = {}

    def node(self, value: Any, at: Location | None = None) -> Node:
        """Return the interpreter value of `value`, located at `at` or else at the anchor."""
        node = self._node(value, at or self.locator.anchor, 0)
        self.sources.fill()
        return node

    def keywords(self, values: Mapping[str, Any], at: Location | None = None) -> Arguments:
        """Return `values` as the keyword arguments of a call. A Node is used unchanged."""
        call = Arguments(at or self.locator.anchor)
        for name, value in values.items():
            location = self.locator.of(name)
            node = value if isinstance(value, Node) else self.node(value, location)
            call.keywords.slots[name] = Entry(location, node)
        return call

    def _node(self, value: Any, at: Location, depth: int) -> Node:
        if isinstance(value, enum.Enum):
            return Scalar(value.value if isinstance(value.value, str) else value.name, at)
        if value is None or type(value) in (bool, int, float, str):
            return Scalar(value, at)
        if isinstance(value, os.PathLike):
            return PathValue(os.fspath(value), at)
        if inspect.ismodule(value):
            return External(value.__name__, at)
        if isinstance(value, type) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return self.sources.definition(value)
        if id(value) in self._converted:
            return self._converted[id(value)][1]
        if depth > _MAX_DEPTH or len(self._converted) > _MAX_OBJECTS or inspect.ismethod(value):
            return UnknownNode(at)
        if isinstance(value, dict):
            return self._mapping(value, at, depth)
        if isinstance(value, list | tuple | set | frozenset):
            kind = next((k.__name__ for k in (list, tuple) if isinstance(value, k)), "set")
            listed = self._cache(value, Seq(at, kind=kind))
            self._fill(listed.slots, enumerate(value), at, depth)
            return listed
        if is_torch(value, "Parameter"):
            parameter = Instance(External("torch.nn.Parameter"), at)
            trains = Entry(at, Scalar(value.requires_grad, at))
            parameter.arguments.keywords.slots["requires_grad"] = trains
            return self._cache(value, parameter)
        return self._instance(value, at, depth) if hasattr(value, "__dict__") else UnknownNode(at)

    def _mapping(self, value: dict[Any, Any], at: Location, depth: int) -> Node:
        converted = self._cache(value, Map(at))
        for key, item in islice(value.items(), _MAX_ITEMS):
            location = self.locator.of(key) if at.path == self.locator.anchor.path else at
            location = at if location == self.locator.anchor else location
            converted.slots[key] = Entry(location, self._node(item, location, depth + 1))
        if len(value) > _MAX_ITEMS:
            converted.slots[MORE] = Entry(at, UnknownNode(at))
        return converted

    def _fill(
        self, slots: Slots, items: Iterable[tuple[Any, Any]], at: Location, depth: int
    ) -> None:
        for count, (key, item) in enumerate(items):
            if count == _MAX_ITEMS:
                slots[MORE] = Entry(at, UnknownNode(at))
                return
            slots[key] = Entry(at, self._node(item, at, depth + 1))

    def _cache(self, value: Any, node: _NodeT) -> _NodeT:
        self._converted[id(value)] = value, node
        return node

    def _instance(self, value: Any, at: Location, depth: int) -> Node:
        cls = self.sources.definition(type(value))
        if is_torch(value, "Tensor") or not isinstance(cls, Class | External):
            return UnknownNode(defined_at(value) or at)
        converted: Instance = self._cache(value, Instance(cls, at))
        self._fill(converted.arguments.keywords.slots, _arguments(value).items(), at, depth)
        if isinstance(cls, Class) or is_a(value, "Namespace"):
            locations = self.sources.attribute_locations(cls)
            for name, item in _attributes(value).items():
                location = locations.get(name, at)
                # Nested layers do not count toward the depth limit.
                deeper = depth + (not is_torch(item, "Module"))
                converted.slots[name] = Entry(location, self._node(item, location, deeper))
        if is_torch(value, "Module"):
            self._module(value, converted, depth)
        return converted

    def _module(self, value: Any, converted: Instance, depth: int) -> None:
        at = converted.at or self.locator.anchor
        if is_a(value, "Sequential", "ModuleList", "ModuleDict"):
            layers = {name: self._node(each, at, depth) for name, each in value._modules.items()}
            if is_a(value, "ModuleDict"):
                entries = Slots((name, Entry(at, node)) for name, node in layers.items())
                converted.arguments.positional = [Map(at, entries)]
            else:
                converted.slots[ITEMS] = Entry(at, Seq(at, layers.values()))
        trained = {each.requires_grad for each in value.parameters()}
        if trained == {False}:
            self.replay_call(converted, "requires_grad_", Scalar(False, at))

    def replay_call(self, owner: Node, method: str, *given: Node) -> None:
        """Send the stubs a method call, such as `half()`, that reproduces the live state."""
        call = Arguments(owner.at, [*given])
        self._interpreter.answer("method", owner, method, call)


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, including a module's parameters, buffers and submodules."""
    attributes = vars(value)
    if not is_torch(value, "Module"):
        return {
            name: item for name, item in attributes.items() if name not in _FRAMEWORK_ATTRIBUTES
        }
    plain = {
        k: v
        for k, v in attributes.items()
        if k not in (*_FRAMEWORK_ATTRIBUTES, "training") and "_hook" not in k
    }
    return {
        **plain,
        **attributes["_parameters"],
        **attributes["_buffers"],
        **attributes["_modules"],
    }


def _arguments(value: Any) -> dict[str, Any]:
    """Return the constructor arguments of a framework's object, as far as it stores them."""
    if isinstance(value, functools.partial):
        return dict(value.keywords)
    if is_torch(value, "Optimizer"):
        learning_rates = {group.get("lr") for group in value.param_groups}
        return {
            **value.defaults,
            "lr": learning_rates.pop() if len(learning_rates) == 1 else object(),
        }
    if is_torch(value, "DataLoader"):
        return _loader(value)
    base = next(
        (b for b in type(value).__mro__ if package_of(b).endswith(("lightning", "torch"))), None
    )
    if base is None or is_torch(value, "Module") or is_a(value, "Trainer", "Strategy", "Dataset"):
        return {}
    with contextlib.suppress(TypeError, ValueError):
        names = inspect.signature(base).parameters
        return {name: vars(value)[name] for name in names if name in vars(value)}
    return {}


def _loader(loader: Any) -> dict[str, Any]:
    given = {"dataset": loader.dataset, "worker_init_fn": loader.worker_init_fn}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {**given, "batch_sampler": loader.batch_sampler}
    is_default = public_name(type(loader.sampler)).endswith("_InfiniteConstantSampler")
    return {
        **given,
        "batch_size": loader.batch_size,
        "sampler": None if is_default else loader.sampler,
    }
