"""Records of wrapped models, and the taints that link a value to its model or DataLoader."""

from typing import NamedTuple, TypeVar, cast

from zdoctor.interpreter.python.objects import External, Instance
from zdoctor.interpreter.python.taint import taints_of
from zdoctor.model.setup import Setup
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, clock

T = TypeVar("T")


class Wrap:
    """A model (`inner`) under an engine, and the wrapper that the engine returned (`outer`).

    The two are the same object if the engine works in place, as `fully_shard` does.
    """

    def __init__(self, setup: Setup, inner: Node, outer: Node, at: Location | None) -> None:
        self.setup, self.inner, self.outer, self.at = setup, inner, outer, at
        self.created_at = next(clock)
        # The model's layers at the time of wrapping, and the frozen ones among them.
        self.parts: set[Node] = set()
        self.frozen: set[Node] = set()


class Parameters(NamedTuple):
    """Taint: the value comes from `owner.parameters()`, called at the logical time `created_at`."""

    owner: Node
    created_at: int
    at: Location | None


class Output(NamedTuple):
    """Taint: the value comes from the forward pass of a wrapped model."""

    wrap: Wrap
    # Where the model was called directly instead of through its wrapper, if it was.
    bypassed_at: Location | None


class Weights(NamedTuple):
    """Taint: the value comes from a wrapped model's `state_dict()`."""

    wrap: Wrap
    # Whether the keys start with DDP's "module.".
    has_prefix: bool
    at: Location | None


class FromLoader(NamedTuple):
    """Taint: the value comes from `loader`."""

    loader: Instance


class Loaded(NamedTuple):
    """Taint: the value comes from the `from_pretrained` call `call`."""

    call: Instance


def taints(kind: type[T], *nodes: Node | None) -> list[T]:
    """Return the taints of the type `kind` on `nodes`, in the same order in every run."""
    found = [taint for taint in taints_of(*nodes) if isinstance(taint, kind)]
    return sorted(
        found, key=lambda taint: [_order(field) for field in cast("tuple[object]", taint)]
    )


def _order(field: object) -> tuple[int, Location]:
    """Return a sort key for one field of a taint: when it was created, and where."""
    created = (
        field
        if isinstance(field, int)
        else getattr(getattr(field, "slots", field), "created_at", 0)
    )
    at = field if isinstance(field, Location) else getattr(field, "at", None)
    return created, at or Location("")


def wrapper(name: str, inner: Node, at: Location | None) -> Instance:
    """Return an instance of the external class `name` whose `module` attribute is `inner`."""
    outer = Instance(External(name), at)
    outer.slots["module"], outer.taints = Entry(at, inner), inner.taints
    return outer
