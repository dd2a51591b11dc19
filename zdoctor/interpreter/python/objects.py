"""Nodes for Python values other than plain data, and the base class of package stubs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Literal

from zdoctor.model.values import Location
from zdoctor.parsers.tree import (
    MORE,
    Container,
    Entry,
    Map,
    Node,
    Scalar,
    Slots,
    UnknownNode,
    unseen_slots,
)

# The slot in which an external container, such as a ModuleList, keeps its items.
ITEMS = "<items>"
# The `kind` of `sys.argv` when the launch command is not known.
UNKNOWN_ARGV = "unknown argv"
_FACTORIES = ("from_pretrained", "from_config", "get_peft_model")


class PathValue(Scalar):
    """A `pathlib.Path`."""

    value: str


class Environment(Map):
    """`os.environ`. A variable that is known to be unset holds None."""

    def __init__(self, at: Location | None) -> None:
        super().__init__(at)
        # Variables that the job does not start with, though a framework may set them to these
        # values. The answer is whether each counts as set meanwhile, or None if that is unknown.
        self.provisional: dict[object, tuple[Entry | None, bool | None]] = {}


class External(Node):
    """A module, class or function from a package that is not interpreted, by dotted name."""

    def __init__(self, name: str, at: Location | None = None) -> None:
        self.name, self.at = name, at


class Member(UnknownNode):
    """An attribute of which only the owner and the name are known."""

    def __init__(self, owner: Node, name: str, at: Location | None) -> None:
        super().__init__(at, owner.needs if isinstance(owner, UnknownNode) else "")
        self.owner, self.name, self.taints = owner, name, owner.taints


def root_of(node: Node) -> Node:
    """Return `a` for the unknown attribute `a.b.c`, and any other node itself."""
    while isinstance(node, Member):
        node = node.owner
    return node


class Scope(Container):
    """The variables of a module, a class body or one call of a function."""

    def __init__(self, path: str, parent: Scope | None = None, in_function: bool = False) -> None:
        super().__init__(Location(path))
        self.path, self.parent, self.in_function = path, parent, in_function
        self.is_class_body = False
        self.star_imports: list[str] = []
        # Names declared `global` or `nonlocal`, with the scope that holds them.
        self.outer_names: dict[str, Scope] = {}

    def enclosing(self) -> Scope:
        """Return the scope that a function defined here closes over, which skips class bodies."""
        return self.parent.enclosing() if self.parent and self.is_class_body else self

    def chain(self) -> Iterator[Scope]:
        """Yield this scope and its parents, ending with the module."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Function(Node):
    """A function or lambda defined in the user's code."""

    def __init__(
        self,
        syntax: ast.FunctionDef | ast.Lambda,
        closure: Scope,
        defaults: dict[str, Node],
        at: Location,
    ) -> None:
        self.syntax, self.closure, self.defaults, self.at = syntax, closure, defaults, at
        self.name = getattr(syntax, "name", "<lambda>")
        self.decorators: set[str] = set()
        self.owner: Class | None = None
        # The location of a decorator that restricts the function to rank 0, if it has one.
        self.first_rank_only_at: Location | None = None
        # If this function is a decorator's wrapper, the function that it decorates.
        self.wraps: Function | None = None

    @property
    def is_generator(self) -> bool:
        return _has_yield(self.syntax)


@lru_cache(maxsize=20_000)
def _has_yield(function: ast.FunctionDef | ast.Lambda) -> bool:
    """Return whether the function has a `yield` that is a statement or an assigned value."""
    pending = list(function.body) if isinstance(function, ast.FunctionDef) else []
    for syntax in pending:
        if isinstance(getattr(syntax, "value", None), ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(syntax, ast.FunctionDef | ast.ClassDef):
            for part in ("body", "orelse", "finalbody", "handlers", "cases"):
                pending += getattr(syntax, part, ())
    return False


class Class(Container):
    """A class defined in the user's code. Its slots are the variables of the class body."""

    def __init__(self, name: str, bases: list[Node], body: Scope, at: Location) -> None:
        super().__init__(at, body.slots)
        self.name, self.is_local = name, body.in_function
        self.is_dataclass = False
        self.body = body
        self.annotations: dict[str, ast.expr] = {}
        # Depth first, keeping each class's last occurrence. This matches Python's MRO for all but
        # unusual hierarchies.
        lineage = [c for base in bases for c in (base.mro if isinstance(base, Class) else [base])]
        self.mro: list[Node] = [self, *reversed(dict.fromkeys(reversed(lineage)))]

    @property
    def fields(self) -> list[str]:
        """The annotated names of the class body, which are the fields of a dataclass."""
        return list(self.annotations)

    def find(self, name: str, after: Class | None = None) -> Node | None:
        """Look up an attribute along the MRO. With `after`, start past that class, as `super`."""
        start = self.mro.index(after) + 1 if after and after in self.mro else 0
        for owner in self.mro[start:]:
            if isinstance(owner, Class) and name in owner.slots:
                return owner.slots[name].node
        return None


class Arguments:
    """The evaluated arguments of one call."""

    def __init__(
        self,
        at: Location | None,
        positional: list[Node] | None = None,
        keywords: Map | None = None,
        more: Node | None = None,
    ) -> None:
        self.at, self.positional, self.keywords = at, positional or [], keywords or Map(None)
        # Set when a `*args` of unknown length follows the positional arguments.
        self.more = more
        # True if the call is a statement, so that nothing looks at its result.
        self.is_discarded = False
        # True once a stub has modelled the call, with any effect that it has on the arguments.
        self.is_modelled = False

    @classmethod
    def unseen(cls, at: Location | None, needs: str = "") -> Arguments:
        """Return arguments about which nothing is known."""
        anything = UnknownNode(at, needs)
        return cls(at, [], Map(at, unseen_slots(anything)), anything)

    def entry(self, name: str, position: int | None = None) -> Entry | None:
        """Return the argument passed at `position` or as the keyword `name`, or None."""
        if position is not None and position < len(self.positional):
            return Entry(self.at, self.positional[position])
        if position is not None and self.more and name not in self.keywords.slots:
            return Entry(self.at, self.more)
        return self.keywords.get(name)

    def node(self, name: str, position: int | None = None) -> Node | None:
        entry = self.entry(name, position)
        return entry.node if entry else None

    def nodes(self) -> list[Node]:
        slots = self.keywords.slots
        return self.positional + [slots[key].node for key in slots if key is not MORE]


class Instance(Container):
    """An instance of a user's class, or the result of calling something external."""

    # The object that this one wraps, if the job is only of interest where it is wrapped.
    replaces: Node | None = None

    def __init__(self, cls: Class | External, at: Location | None) -> None:
        super().__init__(at, Slots())
        self.cls = cls
        # The arguments of the external class or function. For a user's subclass, these are the
        # arguments of `super().__init__`.
        self.arguments = Arguments(at)
        # The arguments that the user's own class was called with.
        self.given: Arguments | None = None

    @property
    def name(self) -> str:
        return self.cls.name.rpartition(".")[2]

    @cached_property
    def externals(self) -> list[str]:
        """The dotted names of the instance's external class or external base classes."""
        lineage = self.cls.mro if isinstance(self.cls, Class) else [self.cls]
        return [cls.name for cls in lineage if isinstance(cls, External)]

    @property
    def is_constructed(self) -> bool:
        """False for the result of an external function, which could be anything, even None."""
        return isinstance(self.cls, Class) or self.name[:1].isupper() or self.name in _FACTORIES

    def method(self, name: str) -> Node | None:
        """Return the method if the user's own code defines it, and otherwise None."""
        return self.cls.find(name) if isinstance(self.cls, Class) else None


class Bound(Node):
    """A method bound to an instance or a class."""

    def __init__(self, function: Function, receiver: Node) -> None:
        self.function, self.receiver, self.at = function, receiver, function.at


class Super(Node):
    """The result of `super()` in a method of the class `after`."""

    def __init__(self, receiver: Instance, after: Class | None, at: Location | None) -> None:
        self.receiver, self.after, self.at = receiver, after, at


class PackageStub:
    """Models the behaviour of one external package.

    The interpreter asks each stub in turn and uses the first answer, so a method returns None for
    anything that the stub does not model. `assigned`, `jumped` and `constructed` are notifications,
    which every stub receives.
    """

    # False if the stub's answers are the same in every job.
    knows_the_job = True

    def call(self, name: str, arguments: Arguments) -> Node | None:
        """Return the result of calling the external function or class with this dotted name."""
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        """Return the result of `owner.name(...)`, which the user's code does not define."""
        return None

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        """Return the value of `owner.name`, which the user's code does not define."""
        return None

    def decorate(self, decorator: Node, function: Function) -> Node | None:
        """Return the result of applying an external decorator to `function`."""
        return None

    def assigned(self, owner: Node, name: str, value: Node, at: Location) -> None:
        """Called just before `owner.name` is set to `value`."""

    def jumped(self, statement: Literal["break", "continue"], at: Location) -> None:
        """Called at each `break` and `continue` statement."""
        pass

    def constructed(self, instance: Instance) -> None:
        """Called after an external class's `__init__` has been called on `instance`."""
