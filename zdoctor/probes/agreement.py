"""The checks that see what a loss curve hides. docs/probe.md gives the measurements."""

from __future__ import annotations

import math
from statistics import median

from zdoctor.launch.outcome import Outcome
from zdoctor.model.runs import CheckResult
from zdoctor.probes.checks import PARITY_TOLERANCE
from zdoctor.probes.plan import SAVE_AT
from zdoctor.train.driver import losses_of

# As a share of the reference's norm. Later steps drift apart in half precision, for no fault.
NORM_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2}
_NORM_STEPS = 3
# The same kernels on the same numbers; the room is for ranks on different kinds of GPU.
REPLICA_TOLERANCE = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 1e-2}


def gradient_norm(run: Outcome, reference: Outcome, precision: str) -> CheckResult:
    """Adam and clipping both cancel a wrong scale, so the loss would not show it."""
    name, limit = "gradient-norm", NORM_TOLERANCE[precision]
    norms, expected = _norms(run), _norms(reference)
    if not (steps := sorted(norms.keys() & expected.keys())):
        return CheckResult(name, "unknown", f"none of the first {_NORM_STEPS} steps gave a norm")
    gaps = {step: abs(norms[step] / expected[step] - 1) for step in steps}
    gap = max(gaps.values())
    for step in (step for step in steps if gaps[step] > limit):
        detail = (
            f"at step {step} the gradient's norm is {norms[step]:.4g}, which is "
            f"{norms[step] / expected[step]:.3f} times the unsharded run's (limit {limit:.1%} off)"
        )
        return CheckResult(name, "fail", detail, gap=gap)
    detail = f"within {gap:.1e} of the unsharded run's, as a share of it (limit {limit:.0e})"
    return CheckResult(name, "pass", detail, gap=gap)


def _norms(run: Outcome) -> dict[int, float]:
    norms = {}
    for event in run.of_kind("step")[:_NORM_STEPS]:
        # After a skipped update the two runs no longer have the same weights.
        if event["skipped"] or not event.get("gradient_norm"):
            break
        norms[event["step"]] = event["gradient_norm"]
    return norms


def replicas(run: Outcome, world_size: int, precision: str) -> CheckResult:
    name, limit = "replicas-agree", REPLICA_TOLERANCE[precision]
    losses = {event["rank"]: event["loss"] for event in run.of_kind("replica")}
    if world_size == 1:
        return CheckResult(name, "skipped", "there is one rank")
    if len(losses) < world_size:
        return CheckResult(name, "unknown", "the run did not finish")
    if broken := tuple(sorted(rank for rank in losses if not math.isfinite(losses[rank]))):
        return CheckResult(name, "fail", "the loss of one batch is not finite", broken)
    gap = max(losses.values()) - min(losses.values())
    if gap <= limit:
        detail = f"every rank's loss on one batch is within {gap:.1e} (limit {limit:.0e})"
        return CheckResult(name, "pass", detail, gap=gap)
    middle = median(losses.values())
    odd = tuple(sorted(rank for rank in losses if abs(losses[rank] - middle) > limit / 2))
    detail = f"the ranks' losses on one batch lie {gap:.1e} apart (limit {limit:.0e})"
    # It takes a majority to tell who is wrong.
    return CheckResult(name, "fail", detail, odd if 2 * len(odd) < world_size else (), gap)


def portable(
    run: Outcome, reopened: Outcome | None, world_size: int, precision: str
) -> CheckResult:
    """`reopened` is None if there was no checkpoint to give it."""
    name, limit, expected = "checkpoint-portable", PARITY_TOLERANCE[precision], losses_of(run)
    if reopened is None:
        return CheckResult(name, "unknown", "there is no whole checkpoint")
    if reopened.failure:
        return CheckResult(name, "fail", f"one process could not use it: {reopened.failure.detail}")
    found = [
        *(("merged into one file", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("merged")),
        *(("evaluated", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("evaluated")),
        *(("resumed on one rank", step, loss) for step, loss in losses_of(reopened).items()),
    ]
    for how, step, loss in found:
        if not abs(loss - expected[step]) <= limit:
            detail = f"{how}, it gives {loss:.5f} at step {step}, not {expected[step]:.5f}"
            return CheckResult(name, "fail", detail)
    gap = max(abs(loss - expected[step]) for _, step, loss in found)
    uses = (
        "merges and evaluates" if world_size == 1 else "merges, evaluates and resumes on one rank"
    )
    return CheckResult(name, "pass", f"it {uses}, within {gap:.1e} (limit {limit:.0e})", gap=gap)
