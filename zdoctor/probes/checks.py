"""The checks on a run's loss curve. docs/probe.md gives the measurements behind the limits."""

from __future__ import annotations

from statistics import fmean

from zdoctor.launch.outcome import Outcome
from zdoctor.model.runs import CheckResult, Status
from zdoctor.probes.plan import SAVE_AT, STEPS
from zdoctor.train.driver import losses_of

NAMES = (
    "finished",
    "loss-falls",
    "parity",
    "checkpoint-round-trip",
    "gradient-norm",
    "replicas-agree",
    "checkpoint-portable",
)
PARITY_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
RESUME_TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 5e-3}
# The mean of the last few losses must lie this share below the mean of the first few.
_LEAST_FALL = 0.1
# Less than this is the noise from one batch to the next.
_NO_FALL = 0.005
_WINDOW = 3

Curve = dict[int, float]


def not_run(status: Status, why: str) -> list[CheckResult]:
    return [CheckResult(name, status, why) for name in NAMES]


def finished(run: Outcome) -> CheckResult:
    if run.failure:
        # Every rank stops on a non-finite loss, but only one was first to have it.
        sources = tuple({event["source"] for event in run.of_kind("non-finite")})
        return CheckResult("finished", "fail", run.failure.detail, sources or run.failure.ranks)
    return CheckResult("finished", "pass", f"{len(losses_of(run))} steps on every rank")


def loss_falls(run: Outcome, reference: Curve) -> CheckResult:
    name, losses = "loss-falls", losses_of(run)
    for event in run.of_kind("non-finite"):
        detail = f"the loss is not finite at step {event['step']}"
        return CheckResult(name, "fail", detail, (event["source"],))
    if len(losses) < STEPS:
        return CheckResult(name, "unknown", _stopped(losses))
    first, last = _ends(losses)
    detail = f"the loss went from {first:.3f} to {last:.3f}"
    if _falls(losses):
        return CheckResult(name, "pass", detail)
    detail += f", which is less than a fall of {_LEAST_FALL:.0%}"
    if skipped := sum(event["skipped"] for event in run.of_kind("step")):
        detail += f"; overflows skipped {skipped} of {STEPS} steps"
    if len(reference) == STEPS and not _falls(reference):
        detail += "; the unsharded run is as flat, so look at the settings, not the engine"
        if last < first * (1 - _NO_FALL):
            # A low rate is no fault, but these few steps cannot show that it trains.
            return CheckResult(name, "unknown", detail)
    return CheckResult(name, "fail", detail)


def parity(run: Outcome, reference: Outcome, precision: str) -> CheckResult:
    name, losses = "parity", losses_of(run)
    if reference.failure:
        return CheckResult(name, "unknown", f"the unsharded run failed: {reference.failure.detail}")
    if losses:
        expected, tolerance = losses_of(reference), PARITY_TOLERANCE[precision]
        result = _compare(name, losses, expected, "the unsharded run", tolerance)
        if result.status == "fail" or len(losses) == STEPS:
            return result
    return CheckResult(name, "unknown", _stopped(losses))


def round_trip(run: Outcome, resumed: Outcome | str, precision: str) -> CheckResult:
    """`resumed` is the run of the new processes, or why there was no checkpoint to give them."""
    name = "checkpoint-round-trip"
    if run.failure:
        blamed = run.failure.ranks
        if any(run.last_phase(rank) == "saving" for rank in blamed):
            return CheckResult(name, "fail", "the checkpoint could not be saved", blamed)
        return CheckResult(name, "unknown", _stopped(losses_of(run)))
    if isinstance(resumed, str):
        return CheckResult(name, "fail", resumed)
    if resumed.failure:
        detail = f"new processes could not resume: {resumed.failure.detail}"
        return CheckResult(name, "fail", detail, resumed.failure.ranks)
    against = f"the run that went on from step {SAVE_AT}"
    return _compare(name, losses_of(resumed), losses_of(run), against, RESUME_TOLERANCE[precision])


def _compare(name: str, curve: Curve, other: Curve, against: str, tolerance: float) -> CheckResult:
    gaps = {step: abs(loss - other[step]) for step, loss in curve.items()}
    gap = max(gaps.values())
    if gap <= tolerance:
        detail = f"within {gap:.1e} of {against} (limit {tolerance:.0e})"
        return CheckResult(name, "pass", detail, gap=gap)
    step = min(step for step in gaps if gaps[step] > tolerance)
    detail = (
        f"the loss leaves {against} at step {step} ({curve[step]:.5f} against "
        f"{other[step]:.5f}); the largest gap is {gap:.1e} and the limit {tolerance:.0e}"
    )
    return CheckResult(name, "fail", detail, gap=gap)


def _ends(curve: Curve) -> tuple[float, float]:
    losses = list(curve.values())
    return fmean(losses[:_WINDOW]), fmean(losses[-_WINDOW:])


def _falls(curve: Curve) -> bool:
    first, last = _ends(curve)
    return last <= first * (1 - _LEAST_FALL)


def _stopped(losses: Curve) -> str:
    return f"the run stopped after {len(losses)} of {STEPS} steps"
