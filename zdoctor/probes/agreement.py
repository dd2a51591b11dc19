"""The checks that see what a loss curve hides."""

from __future__ import annotations

import math
from statistics import median

from zdoctor.launch.outcome import Outcome
from zdoctor.model.probe import ProbeCheck
from zdoctor.probes.limits import Limits
from zdoctor.probes.plan import SAVE_AT
from zdoctor.train.launcher import losses_of

# Later steps drift apart in half precision, for no fault.
_NORM_STEPS = 3


def gradient_norm(run: Outcome, reference: Outcome, limits: Limits) -> ProbeCheck:
    """Adam and clipping both cancel a wrong scale, so the loss would not show it."""
    name, limit = "gradient-norm", limits.norm
    norms, expected = _norms(run), _norms(reference)
    if not (steps := sorted(norms.keys() & expected.keys())):
        # At stage 0 DeepSpeed keeps none, and Transformers gives no chance to take it.
        is_cut_short = run.failure or reference.failure or not expected
        detail = f"none of the first {_NORM_STEPS} updates gave a norm to compare"
        return ProbeCheck(name, "unknown" if is_cut_short else "skipped", detail)
    gaps = {step: abs(norms[step] / expected[step] - 1) for step in steps}
    gap = max(gaps.values())
    for step in (step for step in steps if gaps[step] > limit):
        detail = (
            f"at step {step} the gradient's norm is {norms[step]:.4g}, which is "
            f"{norms[step] / expected[step]:.3f} times the unsharded run's (limit {limit:.1%} off)"
        )
        return ProbeCheck(name, "fail", detail, gap=gap)
    detail = f"within {gap:.1e} of the unsharded run's, as a share of it (limit {limit:.0e})"
    return ProbeCheck(name, "pass", detail, gap=gap)


def first_norm_ratio(run: Outcome, reference: Outcome) -> float:
    norms, expected = _norms(run), _norms(reference)
    return next((norms[step] / expected[step] for step in norms if step in expected), math.nan)


def _norms(run: Outcome) -> dict[int, float]:
    applied = [event for event in run.of_kind("step") if not event["skipped"]][:_NORM_STEPS]
    return {event["step"]: event["gradient_norm"] for event in applied if "gradient_norm" in event}


def replicas(run: Outcome, world_size: int, limits: Limits) -> ProbeCheck:
    name, limit = "replicas-agree", limits.replicas
    losses = {event["rank"]: event["loss"] for event in run.of_kind("replica")}
    if world_size == 1:
        return ProbeCheck(name, "skipped", "there is one rank")
    if len(losses) < world_size:
        return ProbeCheck(name, "unknown", "the run did not finish")
    if non_finite := tuple(sorted(rank for rank in losses if not math.isfinite(losses[rank]))):
        return ProbeCheck(name, "fail", "the loss of one batch is not finite", non_finite)
    gap = max(losses.values()) - min(losses.values())
    if gap <= limit:
        detail = f"every rank's loss on one batch is within {gap:.1e} (limit {limit:.0e})"
        return ProbeCheck(name, "pass", detail, gap=gap)
    median_loss = median(losses.values())
    outliers = tuple(sorted(rank for rank in losses if abs(losses[rank] - median_loss) > limit / 2))
    detail = f"the ranks' losses on one batch lie {gap:.1e} apart (limit {limit:.0e})"
    # It takes a majority to tell who is wrong.
    return ProbeCheck(name, "fail", detail, outliers if 2 * len(outliers) < world_size else (), gap)


def portable(
    run: Outcome,
    reopened: Outcome | None,
    world_size: int,
    limits: Limits,
    callbacks_change_training: bool,
) -> ProbeCheck:
    """`reopened` is None if there was no checkpoint to give it. Where callbacks change the
    training (`callbacks_change_training`), the saved weights need not be those of the next step.
    """
    name, limit, expected = "checkpoint-portable", limits.parity, losses_of(run)
    if reopened is None:
        return ProbeCheck(name, "unknown", "there is no whole checkpoint")
    if reopened.failure:
        return ProbeCheck(
            name,
            reopened.failure.status,
            f"one process could not use it: {reopened.failure.detail}",
        )
    comparisons = [
        *(("merged into one file", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("merged")),
        *(("evaluated", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("evaluated")),
        *(("resumed on one rank", step, loss) for step, loss in losses_of(reopened).items()),
    ]
    if not comparisons:
        return ProbeCheck(name, "unknown", "the time limit passed before it could be checked")
    is_compared = not (callbacks_change_training or reopened.of_kind("weights-may-differ"))
    if not is_compared and math.isfinite(comparisons[0][2]):
        del comparisons[0]
    for how, step, loss in comparisons:
        if not abs(loss - expected[step]) <= limit:
            detail = f"{how}, it gives {loss:.5f} at step {step}, not {expected[step]:.5f}"
            return ProbeCheck(name, "fail", detail)
    gap = max(abs(loss - expected[step]) for _, step, loss in comparisons) if comparisons else None
    detail = "it merges and evaluates, to a loss that your callbacks keep from being compared"
    if is_compared:
        detail = f"it merges and evaluates, within {gap:.1e} (limit {limit:.0e})"
    if world_size > 1:
        detail += (
            ", and resumes on one rank"
            if losses_of(reopened)
            else "; the framework resumes ZeRO only on the same number of ranks"
        )
    return ProbeCheck(name, "pass", detail, gap=gap)
