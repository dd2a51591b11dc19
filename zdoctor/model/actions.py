"""The calls that a training script makes, in order, with the conditions around each."""

from typing import Any, Literal, NamedTuple

from zdoctor.model.settings import Settings
from zdoctor.model.values import ABSENT, Location, Value

Kind = Literal[
    # A call that every rank must make.
    "collective",
    # A call that saves, loads or gathers state, and that every rank must make.
    "joint-save",
    # The model is wrapped by DDP, FSDP or DeepSpeed.
    "wrap",
    # The model is called.
    "forward",
    # Another method of a wrapped model is called.
    "method",
    # An attribute of the inner model is read on a wrapper that lacks it.
    "missing-attribute",
    # Reserved: no frontend records it.
    "load-model",
    # A call under activation checkpointing.
    "recompute",
    # Accelerate's `prepare`, or Fabric's setup of a model or optimizer.
    "prepare",
    # A backward pass.
    "backward",
    # Gradients are clipped.
    "clip",
    # A parameter's gradient is read.
    "read-gradient",
    # An optimizer, a scheduler or an engine steps.
    "step",
    # A `break` statement.
    "break",
    # A `continue` statement.
    "continue",
    # A Trainer validates, tests or predicts.
    "evaluate",
    # A state dict is written to a file.
    "save-weights",
    # A state dict is loaded into a model.
    "load-weights",
    # The process group is initialized.
    "init-group",
    # The rank selects its device.
    "pick-device",
    # A random seed is set.
    "seed",
    # A dataset is split at random.
    "split-data",
    # A DataLoader's sampler conflicts with `shuffle`, or with Accelerate's sharding.
    "make-loader",
    # A module or name that its package has removed is imported.
    "import",
    # Any other call that a rule looks for, told apart by its name.
    "call",
]
Ranks = Literal["all", "first", "others"]


class Guard(NamedTuple):
    """An `if` around an action, whose outcome is unknown until run time or differs by rank."""

    at: Location
    # The ranks that get past it.
    ranks: Ranks
    # The condition's taints, which say what it is computed from: "batch", "loss",
    # "modulo", "rank" or "type-test".
    marks: frozenset[object]
    # The number of enclosing loops.
    depth: int
    # True if the outcome is known for every rank, so that it depends on the rank alone.
    is_decided: bool = False


class Action(NamedTuple):
    """One call that matters to distributed training, such as a collective or a save."""

    kind: Kind
    # The name of the function or method that is called.
    name: str
    at: Location | None
    # The enclosing conditions that are unknown or differ by rank.
    guards: tuple[Guard, ...]
    # The enclosing loops.
    loops: tuple[Location, ...]
    # The names of the enclosing hook and `with` blocks.
    within: tuple[str, ...]
    # Further facts, which depend on the kind.
    details: dict[str, Any]
    # An enclosing test of the engine that could not be decided. The code under such a test is
    # often meant for another engine.
    doubted_at: Location | None = None

    @property
    def rank_guard(self) -> Guard | None:
        """The first condition that keeps some rank from reaching this action."""
        return next((guard for guard in self.guards if guard.ranks != "all"), None)


class Call(NamedTuple):
    """A call of any function, class or method, which `Setup.calls` returns."""

    # As much of the dotted name as is known, such as "accelerate.Accelerator.accumulate".
    name: str
    at: Location | None
    # The keyword arguments by name, and the positional ones as "0", "1" and so on.
    arguments: Settings
    # The enclosing conditions, loops and blocks, as for an `Action`.
    guards: tuple[Guard, ...]
    loops: tuple[Location, ...]
    within: tuple[str, ...]
    # What the receiver and the arguments were computed from, such as "batch", "loss", "rank",
    # "parameters", "gradient" or "loaded" (a pretrained model).
    marks: frozenset[str]
    # Higher for a call that is made later. For a repeated call, this is its last time.
    order: int


class Code:
    """The source of the answers of `Setup.calls` and `Setup.uses`. This one has no Python code."""

    def calls(self, names: tuple[str, ...]) -> list[Call]:
        """See `Setup.calls`."""
        return []

    def uses(self, names: tuple[str, ...], after: int = 0) -> Value[str]:
        """See `Setup.uses`. `after` is the `order` of a call."""
        return ABSENT

    def reads(self, key: str, at: Location | None) -> bool:
        """Return whether the code may look up the config file's key that is written at `at`."""
        return False
