"""Recognizes a loss that the script divides by its number of gradient accumulation steps."""

from __future__ import annotations

from zdoctor.frontends.torch.model_tags import taints
from zdoctor.interpreter.python.taint import WORLD_SIZE, Divided, tainted
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location
from zdoctor.parsers.tree import Node, Scalar, UnknownNode

_STEPS = "accumulation-steps"


def steps_of(setup: Setup, at: Location | None) -> Node:
    """Return what the script gets when it asks its framework for the accumulation steps."""
    steps = setup.accumulation
    node = Scalar(steps.value, steps.at) if isinstance(steps, Known) else UnknownNode(at)
    return tainted(node, _STEPS)


def division_of(loss: Node, setup: Setup) -> Location | None:
    """Return where `loss` was divided by the accumulation steps, if it was."""
    return next((d.at for d in taints(Divided, loss) if _is_by_steps(d, loss, setup)), None)


def _is_by_steps(division: Divided, loss: Node, setup: Setup) -> bool:
    divisor, steps = division.divisor, setup.accumulation
    if division.is_named or _STEPS in divisor.taints:
        return True
    if not (isinstance(divisor, Scalar) and isinstance(steps, Known) and divisor.at):
        return False
    if divisor.value != steps.value or WORLD_SIZE in divisor.taints:
        return False
    if divisor.at == steps.origin:
        return True
    # The same number is written twice. That is evidence only if nothing else explains it: halving
    # a sum of two losses, or averaging over a batch of that size.
    is_other_size = isinstance(setup.micro_batch, Known) and setup.micro_batch.value == steps.value
    is_half = steps.value == 2 and divisor.at[:2] == division.at[:2]
    return division.result is loss and not (is_half or is_other_size)
