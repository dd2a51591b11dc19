"""Rules for a learning rate schedule that does not fit the real job's length."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from zdoctor.model.events import ScheduleReplayed
from zdoctor.model.trace import Runs, Trace
from zdoctor.model.values import Unknown
from zdoctor.rules.base import Label
from zdoctor.rules.runtime.base import Symptom, called, here, runtime_rule

# These are shares of the peak learning rate.
_DEAD, _LOW, _HIGH = 1e-4, 0.15, 0.45
# A schedule ends early if this share of the run is left, and late if it needs this many runs.
_WASTED, _TOO_LONG = 0.2, 1.9
_STEPWISE = ("StepLR", "MultiStepLR")


def _labels(schedule: ScheduleReplayed, trace: Trace) -> list[Label]:
    intervals = [x for e in trace.notes("scheduler-interval") for x in here(e.stack, "set up here")]
    is_own = schedule.at and schedule.at not in schedule.stack
    stepped: list[Label] = [(schedule.at, "it is stepped here")] if is_own else []
    return [*called(schedule.stack, ""), *stepped, *intervals[:1]]


@runtime_rule("warning", "step")
def scheduler_never_stepped(runs: Runs) -> Iterator[Symptom]:
    """A learning rate scheduler is created but never stepped, so the rate stays where it began."""
    trace = runs.first
    schedules = [*trace.all(ScheduleReplayed)]
    rates = {tuple(each.learning_rates) for each in trace.leader.all_steps_of(0)}
    if len(rates) != 1 or any(each.calls for each in schedules):
        return
    for schedule in schedules[-1:]:
        if len({rate for _, rate in schedule.curve}) > 1:
            yield Symptom(
                f"This {schedule.name} is never stepped, so the learning rate stays at "
                f"{schedule.curve[0][1]:.3g} for all {schedule.real_steps:,} steps.",
                "call scheduler.step() after each optimizer step, or after each epoch.",
                _labels(schedule, trace),
                trace.ranks,
            )


@runtime_rule(
    "error",
    "step",
    confirms="schedule-runs-per-process scheduler-stepped-twice schedule-ends-early "
    "scheduler-interval-misplaced",
)
def schedule_length_mismatch(runs: Runs) -> Iterator[Symptom | Unknown]:
    """Over the real job's length, the learning rate schedule ends far too early or too late.

    zdoctor measures how often the scheduler is stepped, and computes its rates for the whole real
    run. It reports a scheduler that raises before the end (an error), and a rate that is 0 for the
    last fifth of the run, rises again after its decay, never finishes its warm-up, or has hardly
    begun to decay at the end.
    """
    trace = runs.first
    for schedule in trace.all(ScheduleReplayed):
        if not (schedule.calls and schedule.curve and (fault := _fault(schedule))):
            continue
        if trace.real_world_size != trace.world_size:
            yield Unknown(f"the schedule's length on {trace.real_world_size} ranks")
            return
        times = "once" if schedule.calls == 1 else f"{schedule.calls} times"
        unit = "optimizer step" if schedule.per == "step" else "epoch"
        yield Symptom(
            f"This {schedule.name} is stepped {times} per {unit}, which makes "
            f"{schedule.real_calls:,} calls in the real run of {schedule.real_steps:,} steps. "
            f"{fault}",
            "give the schedule its lengths in the unit in which it is stepped, and step it once.",
            _labels(schedule, trace),
            trace.ranks,
            "error" if _overruns(schedule) else "warning",
        )


def _overruns(schedule: ScheduleReplayed) -> bool:
    return schedule.fails_at is not None and schedule.fails_at <= schedule.real_calls


def _fault(schedule: ScheduleReplayed) -> str | None:
    end, curve = schedule.real_calls, schedule.curve
    if _overruns(schedule):
        return f"Call {schedule.fails_at:,} raises {schedule.error}"
    # The rate after the last call is never used.
    run = [(call, rate) for call, rate in curve if call < end]
    peak, highest = max((rate for _, rate in run), default=0.0), max(rate for _, rate in curve)
    if len(run) < 2 or schedule.is_cyclic or not highest:
        return None
    if peak < _HIGH * highest and run[-1][1] == peak:
        return f"The warm-up never ends: the rate gets to {peak:.2g}, and not to {highest:.2g}."
    after_peak = run[[rate for _, rate in run].index(peak) :]
    last_alive = max(call for call, rate in run if rate > _DEAD * peak)
    if last_alive + 1 <= (1 - _WASTED) * end and run[-1][0] > last_alive:
        return f"The rate is next to 0 after the first {(last_alive + 1) / end:.0%} of the run."
    if (low := _first_minimum(run, peak)) is not None:
        if any(rate > _HIGH * peak for call, rate in run if call > low):
            return f"The decay is over after {low / end:.0%} of the run, and the rate rises again."
    elif after_peak[-1][1] > _HIGH * peak and schedule.name not in _STEPWISE:
        designed = schedule.fails_at or _first_minimum([(c, r) for c, r in curve], peak)
        if designed and designed >= _TOO_LONG * end:
            share = after_peak[-1][1] / peak
            return (
                f"The decay needs about {designed / end:.0f} times as many, so the rate is still "
                f"at {share:.0%} of its peak at the end."
            )
    return None


def _first_minimum(curve: list[tuple[float, float]], peak: float) -> float | None:
    """Return the call at which a decay has ended, with the rate low and no longer falling."""
    has_risen = False
    for (call, rate), (_, following) in itertools.pairwise(curve):
        has_risen = has_risen or rate > _HIGH * peak
        if has_risen and following >= rate and rate < _LOW * peak:
            return call
    return None
