"""Checks for faults that a loss curve hides: gradient scale, replica drift and bad exports."""

from __future__ import annotations

import math
from statistics import median

from zdoctor.launch.outcome import Outcome
from zdoctor.model.probe import ProbeCheck
from zdoctor.probes.limits import Limits
from zdoctor.probes.plan import SAVE_AT
from zdoctor.train.launcher import step_losses

# In half precision, later gradient norms drift from the reference even in a healthy run.
_NORM_STEPS = 3


def gradient_norm(run: Outcome, reference: Outcome, limits: Limits) -> ProbeCheck:
    """Compare the first gradient norms of `run` with those of the unsharded reference.

    Adam and gradient clipping both cancel a wrong gradient scale, so the loss would not show one.
    """
    name, limit = "gradient-norm", limits.norm
    norms, expected = _norms(run), _norms(reference)
    if not (steps := sorted(norms.keys() & expected.keys())):
        # DeepSpeed records no norm at stage 0, and Transformers has no hook to compute one in.
        hit_time_limit = run.failure or reference.failure or not expected
        detail = f"none of the first {_NORM_STEPS} updates reported a gradient norm"
        return ProbeCheck(name, "unknown" if hit_time_limit else "skipped", detail)
    gaps = {step: abs(norms[step] / expected[step] - 1) for step in steps}
    gap = max(gaps.values())
    for step in (step for step in steps if gaps[step] > limit):
        detail = (
            f"at step {step} the gradient norm is {norms[step]:.4g}, which is "
            f"{norms[step] / expected[step]:.3f} times the unsharded run's "
            f"(at most {limit:.1%} difference is allowed)"
        )
        return ProbeCheck(name, "fail", detail, gap=gap)
    detail = f"relative difference of {gap:.1e} from the unsharded run (limit {limit:.0e})"
    return ProbeCheck(name, "pass", detail, gap=gap)


def first_norm_ratio(run: Outcome, reference: Outcome) -> float:
    """Return the run's first gradient norm divided by the reference's, or NaN if there is none."""
    norms, expected = _norms(run), _norms(reference)
    return next((norms[step] / expected[step] for step in norms if step in expected), math.nan)


def _norms(run: Outcome) -> dict[int, float]:
    """Return the gradient norms of the first updates that were not skipped, by step."""
    applied = [event for event in run.of_kind("step") if not event["skipped"]][:_NORM_STEPS]
    return {event["step"]: event["gradient_norm"] for event in applied if "gradient_norm" in event}


def replicas(run: Outcome, world_size: int, limits: Limits) -> ProbeCheck:
    """Check that all ranks compute the same loss on a common batch after training."""
    name, limit = "replicas-agree", limits.replicas
    losses = {event["rank"]: event["loss"] for event in run.of_kind("replica")}
    if world_size == 1:
        return ProbeCheck(name, "skipped", "there is only one rank")
    if len(losses) < world_size:
        return ProbeCheck(name, "unknown", "the run did not finish")
    if non_finite := tuple(sorted(rank for rank in losses if not math.isfinite(losses[rank]))):
        return ProbeCheck(name, "fail", "the loss on a common batch is not finite", non_finite)
    gap = max(losses.values()) - min(losses.values())
    if gap <= limit:
        detail = f"all ranks' losses on a common batch agree within {gap:.1e} (limit {limit:.0e})"
        return ProbeCheck(name, "pass", detail, gap=gap)
    median_loss = median(losses.values())
    outliers = tuple(sorted(rank for rank in losses if abs(losses[rank] - median_loss) > limit / 2))
    detail = f"the ranks' losses on a common batch differ by {gap:.1e} (limit {limit:.0e})"
    # Blame the outliers only if they are a minority.
    return ProbeCheck(name, "fail", detail, outliers if 2 * len(outliers) < world_size else (), gap)


def portable(
    run: Outcome,
    reopened: Outcome | None,
    world_size: int,
    limits: Limits,
    callbacks_change_training: bool,
) -> ProbeCheck:
    """Check that one process can merge, evaluate and resume the run's checkpoint.

    `reopened` is that process's outcome, or None if there was no checkpoint. If callbacks change
    the training, the saved weights may differ from those that the next step used, so the loss of
    the merged weights only has to be finite.
    """
    name, limit, expected = "checkpoint-portable", limits.parity, step_losses(run)
    if reopened is None:
        return ProbeCheck(name, "unknown", "there is no complete checkpoint")
    if reopened.failure:
        return ProbeCheck(
            name,
            reopened.failure.status,
            f"a single process could not use the checkpoint: {reopened.failure.detail}",
        )
    comparisons = [
        *(("merged into one file", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("merged")),
        *(("evaluated", SAVE_AT + 1, e["loss"]) for e in reopened.of_kind("evaluated")),
        *(("resumed on one rank", step, loss) for step, loss in step_losses(reopened).items()),
    ]
    if not comparisons:
        return ProbeCheck(name, "unknown", "the time limit passed before this check could run")
    is_compared = not (callbacks_change_training or reopened.of_kind("weights-may-differ"))
    if not is_compared and math.isfinite(comparisons[0][2]):
        del comparisons[0]
    for how, step, loss in comparisons:
        if not abs(loss - expected[step]) <= limit:
            detail = (
                f"when {how}, the checkpoint gives a loss of {loss:.5f} at step {step}, but the "
                f"run had {expected[step]:.5f}"
            )
            return ProbeCheck(name, "fail", detail)
    gap = max(abs(loss - expected[step]) for _, step, loss in comparisons) if comparisons else None
    detail = (
        "the checkpoint merges and evaluates (that loss is not compared, because your callbacks "
        "may change the saved weights)"
    )
    if is_compared:
        detail = f"the checkpoint merges and evaluates to within {gap:.1e} (limit {limit:.0e})"
    if world_size > 1:
        detail += (
            ", and resumes on one rank"
            if step_losses(reopened)
            else "; the framework resumes ZeRO only on the same number of ranks"
        )
    return ProbeCheck(name, "pass", detail, gap=gap)
