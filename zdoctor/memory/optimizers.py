"""The state and the temporary tensors of the common optimizers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from zdoctor.memory.job import FULL


class OptimizerCost(NamedTuple):
    """What one kind of optimizer allocates for a parameter."""

    title: str
    # The tensors of the parameter's shape that it keeps.
    states: int
    # The bytes of one element of those, or None for the parameter's own dtype.
    state_bytes: float | None = None
    # The temporary copies that a step makes of all parameters at once, and of one at a time.
    copies_of_all: int = 0
    copies_of_one: int = 0
    # Whether a matrix has only a row and a column of state.
    is_factored: bool = False

    def state_sizes(self, shape: tuple[int, ...], parameter_bytes: int) -> list[int]:
        """Return the bytes of each state tensor of a parameter."""
        count = math.prod(shape)
        if self.is_factored and len(shape) > 1:
            return [FULL * count // max(shape[-1], 1), FULL * count // max(shape[-2], 1)]
        return [math.ceil(count * (self.state_bytes or parameter_bytes))] * self.states


# A quantized state has an fp32 scale for each block of 256, or at 4 bits of 128.
_8_BITS, _4_BITS = 1 + 4 / 256, 0.5 + 4 / 128
OPTIMIZERS = {
    # On CUDA, torch's optimizers default to `foreach`, which works on all parameters at once.
    "adamw": OptimizerCost("AdamW (foreach)", 2, copies_of_all=1),
    "adamw-fused": OptimizerCost("fused AdamW", 2),
    "adamw-loop": OptimizerCost("AdamW (one parameter at a time)", 2, copies_of_one=2),
    "adamw-32bit": OptimizerCost("AdamW with fp32 state", 2, FULL),
    "adamw-8bit": OptimizerCost("8-bit AdamW", 2, _8_BITS),
    "adamw-4bit": OptimizerCost("4-bit AdamW", 2, _4_BITS),
    "amsgrad": OptimizerCost("AdamW with amsgrad", 3, copies_of_all=1),
    "ademamix": OptimizerCost("AdEMAMix", 3, FULL),
    "ademamix-8bit": OptimizerCost("8-bit AdEMAMix", 3, _8_BITS),
    "adafactor": OptimizerCost("Adafactor", 1, FULL, copies_of_one=3, is_factored=True),
    "adagrad": OptimizerCost("Adagrad", 1, copies_of_all=2),
    "rmsprop": OptimizerCost("RMSprop", 1, copies_of_all=1),
    "lion": OptimizerCost("Lion", 1, copies_of_one=1),
    "lion-8bit": OptimizerCost("8-bit Lion", 1, _8_BITS),
    "muon": OptimizerCost("Muon", 1, copies_of_one=2),
    "sgd": OptimizerCost("SGD without momentum", 0),
    "sgd-momentum": OptimizerCost("SGD with momentum", 1),
}
# These keep their state in a low rank, or step during the backward pass.
_UNMODELLED = re.compile("galore|apollo|lomo|badam|mini|onebit|zeroone")
_FAMILIES = ("adafactor", "adagrad", "ademamix", "rmsprop", "lion", "muon", "sgd", "adam", "lamb")


def kind_of(name: str, options: Mapping[str, object]) -> str | None:
    """Return the key in OPTIMIZERS for a class's name or the Trainer's `optim`, if there is one."""
    name = name.rpartition(".")[2].lower()
    family = next((each for each in _FAMILIES if each in name), None)
    if family is None or _UNMODELLED.search(name):
        return None
    if family == "sgd":
        return "sgd-momentum" if options.get("momentum", 0) != 0 else "sgd"
    family = "adamw" if family in ("adam", "lamb") else family
    if (bits := re.search(r"(4|8|32)bit", name)) and f"{family}-{bits[0]}" in OPTIMIZERS:
        return f"{family}-{bits[0]}"
    if family != "adamw":
        return family
    if options.get("amsgrad"):
        return "amsgrad"
    if options.get("fused") or "fused" in name or "cpuadam" in name:
        return "adamw-fused"
    return "adamw-loop" if options.get("foreach") is False else "adamw"
