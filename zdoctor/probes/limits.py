"""Tolerances: how far a healthy run may differ from its reference.

docs/probe.md lists them, and docs/benchmarks.md has the measured differences behind each one.
"""

from __future__ import annotations

from typing import NamedTuple


class Limits(NamedTuple):
    """The tolerances of one run. All but `norm` are absolute differences in the loss."""

    parity: float
    resume: float
    # Replicas run the same kernels on the same inputs. The margin allows for mixed GPU models.
    replicas: float
    # Relative to the reference's gradient norm.
    norm: float


_BY_PRECISION = {
    "fp32": Limits(1e-4, 1e-4, 1e-4, 1e-3),
    "fp16": Limits(5e-3, 5e-3, 2e-3, 2e-2),
    "bf16": Limits(3e-2, 5e-3, 1e-2, 5e-2),
}
# With no fp32 copy of the weights, as in Lightning's bf16-true, small updates are rounded away.
HALF_WEIGHTS_FACTOR = 3.0
# The built-in model's first loss.
_BUILT_IN_FIRST_LOSS = 5.6
# Another model may amplify rounding errors far more than the built-in one.
_USER_MODEL_FACTOR = {"fp32": 10.0, "fp16": 4.0, "bf16": 3.0}


def limits_for(precision: str, user_model_first_loss: float | None = None) -> Limits:
    """Return the tolerances for `precision`, scaled if a user's model gives its first loss."""
    base = _BY_PRECISION[precision]
    if user_model_first_loss is None:
        return base
    factor = _USER_MODEL_FACTOR[precision]
    scale = factor * max(abs(user_model_first_loss) / _BUILT_IN_FIRST_LOSS, 0.1)
    return Limits(
        base.parity * scale, base.resume * scale, base.replicas * scale, base.norm * factor
    )
