"""The interpreter's core: function calls, object construction and attribute lookup."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator

from zdoctor.interpreter.python.binding import bind, bind_fields
from zdoctor.interpreter.python.context import Context, pushed
from zdoctor.interpreter.python.expressions import Expressions
from zdoctor.interpreter.python.heap import Heap, either
from zdoctor.interpreter.python.imports import Importer
from zdoctor.interpreter.python.limits import CallLimits
from zdoctor.interpreter.python.objects import (
    Arguments,
    Bound,
    Class,
    External,
    Function,
    Instance,
    Member,
    PackageStub,
    Scope,
    Super,
)
from zdoctor.interpreter.python.operators import unknown
from zdoctor.interpreter.python.statements import Frame
from zdoctor.interpreter.python.taint import RANK, UnknownIterable, tainted, taints_of
from zdoctor.interpreter.python.usage import Usage, dotted
from zdoctor.model.actions import Guard
from zdoctor.model.values import Location
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import Entry, Map, Node, NotAnalyzed, Scalar, Seq, UnknownNode, is_none

MAX_STEPS = 400_000
_STEPS_PER_ATTEMPT = 40_000
_MAX_POSSIBLE_OBJECTS = 6
# Context managers that are also used as decorators.
_GRADIENT_MODES = {"no_grad", "inference_mode"}
# Base classes that add no constructor and no behaviour.
_MARKER_BASES = {
    "builtins.object",
    "abc.ABC",
    "typing.Generic",
    "typing.NamedTuple",
    "typing.Protocol",
}
# External functions with these names are assumed not to change their arguments.
_READ_ONLY_CALLEES = re.compile(
    r"log|print|info|debug|warn|save|dump|write|wandb|fit$|^torch|lightning"
)


class Interpreter:
    """Interprets one program once, and holds the state that all of its frames share.

    `entry` is the program's main script, or the config that names its classes.
    """

    def __init__(self, files: Files, entry: str) -> None:
        self.heap, self.context = Heap(), Context()
        self.usage = Usage(self.context)
        self.stubs: list[PackageStub] = []
        self._listeners: dict[tuple[str, int], list[tuple[Callable[..., Node | None], bool]]] = {}
        self.importer = Importer(files, entry, self)
        self.frames: list[Frame] = []
        self.limits = CallLimits(self)
        self.steps, self._limit = 0, MAX_STEPS
        # Called with the name of every attribute that the program reads.
        self.on_read: Callable[[str], None] | None = None

    def tick(self, steps: int = 1) -> None:
        """Count `steps` against the step limit, and raise `NotAnalyzed` once it is exceeded."""
        self.steps += steps
        if self.steps > self._limit:
            raise NotAnalyzed(f"analysing its code takes more than {MAX_STEPS:,} steps")

    def attempt(self, interpret: Callable[[], object]) -> bool:
        """Call `interpret` under a smaller step limit, and return False if it ran out of steps.

        Use this for code that the job's settings do not depend on, so that one long function does
        not stop the whole check.
        """
        outer, self._limit = self._limit, min(self._limit, self.steps + _STEPS_PER_ATTEMPT)
        try:
            interpret()
        except NotAnalyzed:
            if self.steps > outer:
                raise
            return False
        finally:
            self._limit = outer
        return True

    def run_module(self, scope: Scope, syntax: ast.Module) -> None:
        Frame(self, scope).block(syntax.body)

    def evaluate(self, syntax: ast.expr, scope: Scope) -> Node:
        return Expressions(self, scope).value(syntax)

    def call(self, callee: Node, arguments: Arguments) -> Node:
        """Interpret a call and return its result, which is unknown if the callee is."""
        if isinstance(callee, Function):
            return self._run(callee, arguments)
        if isinstance(callee, Bound):
            positional = [callee.receiver, *arguments.positional]
            bound = Arguments(arguments.at, positional, arguments.keywords, arguments.more)
            return self._run(callee.function, bound)
        if isinstance(callee, Class):
            return self._instantiate(callee, arguments)
        if isinstance(callee, External):
            self.usage.call(callee.name, arguments)
            self.usage.pass_keywords(callee, arguments)
            known = self.answer("call", callee.name, arguments)
            arguments.is_modelled = known is not None
            return known or self._construct(Instance(callee, arguments.at), arguments)
        if isinstance(callee, Member):
            return self._call_member(callee, arguments)
        if isinstance(callee, UnknownNode) and callee.options:
            options, at = filter(None, callee.options), callee.at
            return either(self.heap.try_each(options, lambda o: self.call(o, arguments), at), at)
        if isinstance(callee, Instance) and callee.method("__call__"):
            return self.call(self.attribute(callee, "__call__", arguments.at), arguments)
        known = self.answer("method", callee, "__call__", arguments)
        return known or _unknown_result(callee, arguments)

    def call_method(self, owner: Instance, name: str, *positional: Node) -> Node | None:
        """Call a method as a framework would. Return None if the user does not define it."""
        if owner.method(name) is None:
            return None
        method = self.attribute(owner, name, owner.at)
        return self.call(method, Arguments(method.at, list(positional)))

    def iterable(self, source: Node, at: Location | None) -> Node:
        """Return what a loop over `source` takes its items from.

        For the user's own iterator, such as a prefetcher, that has the taints of what it holds.
        """
        is_own = isinstance(source, Instance) and not source.taints and source.method("__iter__")
        if not (is_own and isinstance(source, Instance)):
            return source
        held = [entry.node for _, entry in source.entries()]
        return UnknownIterable(unknown(at, *held), tainted(UnknownNode(at), *taints_of(*held)), at)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node:
        """Return `owner.name`, from the user's code if possible and otherwise from the stubs."""
        found: Node | None = None
        if self.on_read:
            self.on_read(name)
        if isinstance(owner, UnknownNode) and (objects := _possible_objects(owner)):
            return either([self.attribute(each, name, at) for each in objects], owner.at)
        if isinstance(owner, UnknownNode):
            found = self.heap.rank_attribute(owner, name)
        elif isinstance(owner, Scope):
            found = Map(at, owner.slots) if name == "__dict__" else owner.node(name)
            found = found or self.importer.submodule(owner, name)
        elif isinstance(owner, Class):
            found = self._bind_method(owner.find(name), None, owner)
        elif isinstance(owner, Super) and isinstance(cls := owner.receiver.cls, Class):
            found = self._bind_method(cls.find(name, owner.after), owner.receiver, cls)
        elif isinstance(owner, Instance):
            found = Map(at, owner.slots) if name == "__dict__" else None
            found = found or (owner.slots[name].node if name in owner.slots else None)
            found = found or self._bind_method(owner.method(name), owner, owner.cls)
        found = found or self.answer("attribute", owner, name, at)
        if found is None and isinstance(owner, External):
            return External(f"{owner.name}.{name}", at)
        return found or Member(owner, name, at)

    def escape(self, callee: Node, arguments: Arguments) -> None:
        """Mark mutable arguments as unknown after a call to code that cannot be interpreted.

        This applies to calls whose result is discarded. Such a call exists for its side effects,
        which may include changing its arguments.
        """
        name = _external_name(callee)
        if name is None or arguments.is_modelled or _READ_ONLY_CALLEES.search(name.lower()):
            return
        for node in arguments.nodes():
            is_namespace = isinstance(node, Instance) and node.name == "Namespace"
            if isinstance(node, Map | Seq | Instance) and (
                is_namespace or type(node) is not Instance
            ):
                self.heap.forget(node, UnknownNode(arguments.at))

    def initialisers(self, instance: Node) -> Iterator[Frame]:
        """Yield the frames of the `__init__` calls in progress on `instance`, innermost first."""
        for frame in reversed(self.frames):
            name = frame.running_function.name if frame.running_function else None
            if name == "__init__" and frame.receiver is instance:
                yield frame

    def _run(self, function: Function, arguments: Arguments) -> Node:
        """Interpret a call of one of the user's functions, within the limits."""
        self.usage.interpreted.add(function)
        if self.limits.leaves_out(function, arguments):
            self.escape(UnknownNode(None), arguments)
            return _unknown_result(function, arguments)
        if self.limits.is_too_deep(function, arguments):
            self.usage.left_out[function.syntax] = function.closure
            return _unknown_result(function, arguments)
        return self.limits.measure(function, lambda: self._run_body(function, arguments))

    def _run_body(self, function: Function, arguments: Arguments) -> Node:
        scope = Scope(function.closure.path, function.closure, in_function=True)
        scope.slots.update(bind(function, arguments))
        frame = Frame(self, scope, function, next(iter(arguments.positional), None))
        frame.called_at = arguments.at
        self.frames.append(frame)
        at = function.first_rank_only_at
        guard = Guard(at, "first", frozenset({RANK}), len(self.context.loops), True) if at else None
        try:
            modes = sorted(function.decorators & _GRADIENT_MODES)
            with pushed(self.context.guards, guard), pushed(self.context.within, *modes):
                if not function.is_generator:
                    return frame.run_body()
                # A generator's body runs later, if at all. Discard its writes, and keep only the
                # calls that it makes and the taints of what it yields.
                with self.heap.speculate():
                    self.attempt(frame.run_body)
                items = tainted(_unknown_result(function, arguments), *frame.yielded)
                return Seq(arguments.at, kind="generator", more=items)
        except NotAnalyzed:
            self.usage.left_out[function.syntax] = function.closure
            raise
        finally:
            self.frames.pop()

    def _instantiate(self, cls: Class, arguments: Arguments) -> Node:
        instance = Instance(cls, arguments.at)
        instance.given = arguments
        self.usage.instantiated[cls] = None
        if cls.is_dataclass and "__init__" not in cls.slots:
            instance.slots.update(bind_fields(cls, arguments, self.call))
            if set(instance.externals) - _MARKER_BASES:
                self._construct(instance, arguments)
            self.call_method(instance, "__post_init__")
        elif instance.method("__init__"):
            self.call(self.attribute(instance, "__init__", arguments.at), arguments)
        elif set(instance.externals) - _MARKER_BASES:
            if not self._is_framework_class(instance):
                # This is a pydantic model or similar, whose fields could come from anywhere.
                unseen = Entry(arguments.at, UnknownNode(arguments.at))
                instance.slots.update(
                    (name, arguments.entry(name) or unseen) for name in cls.fields
                )
            self._construct(instance, arguments)
        return instance

    def _is_framework_class(self, instance: Instance) -> bool:
        return any("lightning" in name or name.startswith("torch.") for name in instance.externals)

    def _construct(self, instance: Instance, arguments: Arguments) -> Instance:
        """Record the arguments of an external constructor, and notify the stubs."""
        instance.arguments = arguments
        if isinstance(instance.cls, External):
            instance.taints = taints_of(*arguments.nodes())
        self.answer("constructed", instance)
        return instance

    def _call_member(self, member: Member, arguments: Arguments) -> Node:
        owner = member.owner
        self.usage.call(dotted(owner, member.name), arguments, owner)
        self.usage.pass_keywords(member, arguments)
        if isinstance(owner, Super):
            if member.name == "__init__":
                self._construct(owner.receiver, arguments)
                return Scalar(None, arguments.at)
            owner = owner.receiver
        known = self.answer("method", owner, member.name, arguments)
        return known or _unknown_result(owner, arguments)

    def _bind_method(self, found: Node | None, receiver: Node | None, cls: Node) -> Node | None:
        """Apply Python's rules for static methods, class methods, properties and methods."""
        if not isinstance(found, Function) or "staticmethod" in found.decorators:
            return found
        if "classmethod" in found.decorators:
            return Bound(found, cls)
        if receiver is None:
            return found
        if found.decorators & {"property", "cached_property"}:
            return self._run(found, Arguments(found.at, [receiver]))
        return Bound(found, receiver)

    def answer(self, hook: str, *arguments: object) -> Node | None:
        """Call the method `hook` of each stub in turn, and return the first answer, if any."""
        key = hook, len(self.stubs)
        if key not in self._listeners:
            inherited = getattr(PackageStub, hook)
            overriding = (s for s in self.stubs if getattr(type(s), hook) is not inherited)
            self._listeners[key] = [(getattr(s, hook), s.knows_the_job) for s in overriding]
        for listener, knows_the_job in self._listeners[key]:
            if found := listener(*arguments):
                if knows_the_job:
                    self.importer.depends_on_job()
                return found
        return None


def _possible_objects(node: UnknownNode) -> list[Node]:
    """Return what `node` may be, if that is one object or a few of the user's own classes.

    None is left out, since reading its attribute would raise.
    """
    objects = [option for option in node.options if option and not is_none(option)]
    are_own = all(isinstance(each, Instance) and isinstance(each.cls, Class) for each in objects)
    is_one = len(objects) == 1 and isinstance(objects[0], Instance)
    return objects if is_one or (are_own and len(objects) <= _MAX_POSSIBLE_OBJECTS) else []


def _unknown_result(callee: Node, arguments: Arguments) -> UnknownNode:
    """Return an unknown result that carries the taints of the callee and its arguments."""
    result = unknown(arguments.at, callee)
    result.taints |= taints_of(*arguments.nodes(), arguments.more)
    return result


def _external_name(callee: Node) -> str | None:
    """Return the name of a callee that may change its arguments unseen, or "" if it has none.

    Return None for the user's own code, for methods of known objects, and for packages whose
    effects the stubs model.
    """
    if isinstance(callee, External):
        is_known = callee.name.startswith(("builtins.", "os.", "deepspeed.", "argparse."))
        return None if is_known else callee.name
    if isinstance(callee, Member):
        if isinstance(callee.owner, UnknownNode):
            return f"{_external_name(callee.owner) or ''}.{callee.name}"
        return None
    return "" if isinstance(callee, UnknownNode) and not callee.options else None
