"""Checks on a run's loss curve: it finishes, falls, matches the reference and resumes."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean

from zdoctor.launch.outcome import Outcome
from zdoctor.model.probe import ProbeCheck, Status
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes import causes
from zdoctor.probes.downscale import STEPS
from zdoctor.probes.limits import Limits
from zdoctor.probes.plan import SAVE_AT
from zdoctor.train.launcher import step_losses

NAMES = (
    "finished",
    "loss-falls",
    "parity",
    "checkpoint-round-trip",
    "gradient-norm",
    "replicas-agree",
    "checkpoint-portable",
)
# The mean of the last few losses must be this fraction below the mean of the first few.
_MIN_DECREASE = 0.1
# A user's model trains on one batch, so its curve has no noise. It may also learn slowly.
_MIN_USER_MODEL_DECREASE = 0.005
# A smaller decrease than this is batch-to-batch noise.
_NOISE_DECREASE = 0.005
_WINDOW = 3
_NO_TIME = "the time limit passed before this check could run"

Curve = dict[int, float]


def not_run(status: Status, why: str) -> list[ProbeCheck]:
    """Return every per-run check with the same status and reason, for a run that did not happen."""
    return [ProbeCheck(name, status, why) for name in NAMES]


def finished(run: Outcome) -> ProbeCheck:
    """Check that every rank completed every step, and name the ranks to blame if not."""
    if run.failure:
        # Every rank stops on a non-finite loss, so blame only the rank where it started.
        sources = tuple({event["source"] for event in run.of_kind("non-finite")})
        ranks, detail = sources or run.failure.ranks, run.failure.detail
        stacks = [event["stack"] for event in run.of_kind("error") if event["rank"] in ranks]
        detail += f", in {stacks[0]}" if stacks and not sources else ""
        return ProbeCheck("finished", run.failure.status, detail, ranks)
    return ProbeCheck("finished", "pass", f"{len(step_losses(run))} steps on every rank")


def loss_falls(
    run: Outcome, reference: Outcome, config: TrainConfig, has_user_model: bool
) -> ProbeCheck:
    """Check that the loss decreased, and list the likely causes if it did not."""
    name, losses, expected = "loss-falls", step_losses(run), step_losses(reference)
    for event in run.of_kind("non-finite"):
        detail = f"the loss is not finite at step {event['step']}"
        cause = causes.skipped_steps(run)
        return ProbeCheck(name, "fail", detail + f"; {cause}" * bool(cause), (event["source"],))
    if len(losses) < STEPS:
        return ProbeCheck(name, "unknown", _stopped_early(losses))
    first, last = _first_and_last_mean(losses)
    parts = [f"the loss went from {first:.3f} to {last:.3f}"]
    min_decrease = _MIN_USER_MODEL_DECREASE if has_user_model else _MIN_DECREASE
    if _falls(losses, min_decrease):
        parts += filter(None, [causes.skipped_steps(run)])
        return ProbeCheck(name, "pass", "; ".join(parts))
    parts[0] += f", but must fall by at least {min_decrease * 100:g}%"
    parts += (found := causes.flat_loss_causes(run, config.optimizer.lr))
    if len(expected) == STEPS and not _falls(expected, min_decrease):
        cause = "model" if has_user_model else "settings"
        parts.append(f"the unsharded run is also flat, so check the {cause}, not the engine")
        if last < first - abs(first) * _NOISE_DECREASE or (has_user_model and not found):
            # A low learning rate is valid, but so few steps cannot show that the model trains.
            return ProbeCheck(name, "unknown", "; ".join(parts))
    return ProbeCheck(name, "fail", "; ".join(parts))


def parity(
    run: Outcome,
    reference: Outcome,
    limits: Limits,
    peak_lr: float = 0.0,
    uses_run_lrs: bool = True,
) -> ProbeCheck:
    """Compare the loss at every step with that of the unsharded reference.

    With `uses_run_lrs`, the reference replayed the run's learning rates. A wrong schedule then
    cannot show in the loss, so the run's peak learning rate is also compared with `peak_lr`.
    """
    name, losses, expected = "parity", step_losses(run), step_losses(reference)
    if reference.failure:
        return ProbeCheck(name, "unknown", f"the unsharded run failed: {reference.failure.detail}")
    if not (losses and expected):
        return ProbeCheck(name, "unknown", _stopped_early(losses) if expected else _NO_TIME)
    if not uses_run_lrs and _updates(run) != _updates(reference)[: len(losses)]:
        detail = (
            "this run and the single-process run with your callbacks differ in learning rates "
            "or in skipped steps, so their losses cannot be compared"
        )
        return ProbeCheck(name, "skipped", detail)
    result = _compare(name, losses, expected, "the unsharded run", limits.parity)
    found = [causes.wrong_peak_lr(run, peak_lr)]
    if result.status == "fail" or found[0]:
        found.append(causes.unchanged_parameters(run))
        detail = "; ".join(filter(None, [result.detail * (result.status == "fail"), *found]))
        return replace(result, status="fail", detail=detail)
    return result if len(losses) == STEPS else ProbeCheck(name, "unknown", _stopped_early(losses))


def round_trip(run: Outcome, resumed: Outcome | str, limits: Limits) -> ProbeCheck:
    """Check that new processes resume the checkpoint and match the uninterrupted run.

    `resumed` is their outcome, or the reason why there was no checkpoint to resume.
    """
    name = "checkpoint-round-trip"
    if run.failure:
        blamed = run.failure.ranks
        if "saving" in map(run.last_phases().get, blamed):
            cause = "".join(f": {e['message']}" for e in run.of_kind("error")[:1])
            return ProbeCheck(name, "fail", f"the checkpoint could not be saved{cause}", blamed)
        return ProbeCheck(name, "unknown", _stopped_early(step_losses(run)))
    if isinstance(resumed, str):
        return ProbeCheck(name, "fail", resumed)
    if resumed.failure:
        detail = f"new processes could not resume: {resumed.failure.detail}"
        return ProbeCheck(name, resumed.failure.status, detail, resumed.failure.ranks)
    if not step_losses(resumed):
        return ProbeCheck(name, "unknown", _NO_TIME)
    for event in resumed.of_kind("state-lost"):
        return ProbeCheck(name, "fail", f"a callback's state was not restored: {event['message']}")
    for event, before in zip(resumed.of_kind("step"), run.of_kind("step")[SAVE_AT:], strict=False):
        if not math.isclose(event["lr"], before["lr"], rel_tol=1e-6):
            detail = (
                f"the schedule or the loss scale was not restored: at step {event['step']} the "
                f"resumed run's learning rate is {event['lr']:.3g}, not {before['lr']:.3g}"
            )
            return ProbeCheck(name, "fail", detail)
    against = f"the run that continued past step {SAVE_AT}"
    return _compare(name, step_losses(resumed), step_losses(run), against, limits.resume)


def _updates(run: Outcome) -> list[tuple[float, bool]]:
    return [(event["lr"], event["skipped"]) for event in run.of_kind("step")]


def _compare(name: str, curve: Curve, other: Curve, against: str, tolerance: float) -> ProbeCheck:
    gaps = {step: abs(loss - other[step]) for step, loss in curve.items()}
    gap = max(gaps.values())
    if gap <= tolerance:
        detail = f"within {gap:.1e} of {against} (limit {tolerance:.0e})"
        return ProbeCheck(name, "pass", detail, gap=gap)
    step = min(step for step in gaps if gaps[step] > tolerance)
    detail = (
        f"the loss diverges from {against} at step {step} ({curve[step]:.5f} instead of "
        f"{other[step]:.5f}); the largest difference is {gap:.1e} (limit {tolerance:.0e})"
    )
    return ProbeCheck(name, "fail", detail, gap=gap)


def _first_and_last_mean(curve: Curve) -> tuple[float, float]:
    losses = list(curve.values())
    return fmean(losses[:_WINDOW]), fmean(losses[-_WINDOW:])


def _falls(curve: Curve, min_decrease: float) -> bool:
    first, last = _first_and_last_mean(curve)
    return last <= first - abs(first) * min_decrease


def _stopped_early(losses: Curve) -> str:
    return f"the run stopped after {len(losses)} of {STEPS} steps"
