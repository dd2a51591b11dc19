"""The learning-rate scheduler in a DeepSpeed config."""

from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.model import effective
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Value
from zdoctor.rules.autofix import owners
from zdoctor.rules.autofix.base import change, fix_typo, in_config, place
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    known,
    label,
    matches,
    present,
    rule,
)


def _config_scheduler_name(setup: Setup) -> str | None:
    schedule = setup.config_schedule
    return (
        schedule.value.name
        if isinstance(schedule, Known) and effective.uses_config_schedule(setup)
        else None
    )


@rule("error", "deepspeed", fixes="safe")
def unknown_scheduler(setup: Setup) -> Iterator[Violation]:
    """The scheduler's `type` is neither DeepSpeed's nor torch's."""
    valid = (
        [*facts("deepspeed")["schedulers"], *facts("torch")["schedulers"]]
        if _config_scheduler_name(setup)
        else []
    )
    if (name := _config_scheduler_name(setup)) and name not in valid:
        guess = nearest(name, valid)
        yield Violation(
            f"DeepSpeed has no scheduler {name}. It raises an AssertionError as it initialises.",
            f"did you mean {guess}?"
            if guess
            else f"use one of {', '.join(facts('deepspeed')['schedulers'])}.",
            label(setup.config_schedule, "the type"),
            autofix=fix_typo(place(setup.config_schedule), "type", name, valid),
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def scheduler_parameter_missing(setup: Setup) -> Iterator[Violation]:
    """The scheduler lacks a parameter that has no default, such as `total_num_steps`."""
    for key in (
        facts("deepspeed")["scheduler_requires"].get(name, ())
        if (name := _config_scheduler_name(setup))
        else ()
    ):
        if holds(absent(setup.deepspeed[f"scheduler.params.{key}"])):
            yield Violation(
                f"{name} needs {key}. DeepSpeed raises a TypeError as it initialises.",
                f"add {key} to scheduler.params.",
                [
                    *label(setup.config_schedule, "the scheduler"),
                    *label(setup.deepspeed["scheduler.params"], "its parameters"),
                ],
                autofix=owners.add_total_steps(setup) if key == "total_num_steps" else None,
            )


@rule("error", "deepspeed")
def torch_scheduler_under_zero(setup: Setup) -> Iterator[Violation]:
    """A torch scheduler in the config is handed ZeRO's wrapper, which it refuses."""
    if (
        (name := _config_scheduler_name(setup))
        and name in facts("torch")["schedulers"]
        and holds(matches(setup.zero_stage))
    ):
        yield Violation(
            f"{name} is torch's, and refuses ZeRO's optimizer. DeepSpeed raises a TypeError as it "
            "initialises.",
            "build the scheduler in the code and pass it in, or use one of DeepSpeed's own.",
            [
                *label(setup.config_schedule, "the scheduler"),
                *label(setup.zero_stage, "ZeRO is on"),
            ],
        )


@rule("error", "deepspeed", since="deepspeed 0.19.3", fixes="safe")
def warmup_of_no_steps(setup: Setup) -> Iterator[Violation]:
    """`warmup_num_steps` is 0, which DeepSpeed refuses."""
    steps = setup.deepspeed.integer("scheduler.params.warmup_num_steps")
    if (_config_scheduler_name(setup) or "").startswith("Warmup") and equals(steps, 0) is True:
        yield Violation(
            "warmup_num_steps is 0. DeepSpeed raises a ValueError as it initialises.",
            "make it 1.",
            label(steps, "the value"),
            # The releases that took 0 ran it just as they run 1.
            autofix=change(steps, "warmup_num_steps", 1, safe=True),
        )


@rule("warning", "deepspeed", until="deepspeed 0.17", fixes="unsafe")
def warmup_peak_left_to_default(setup: Setup) -> Iterator[Violation]:
    """On older releases, `WarmupLR` without `warmup_max_lr` peaks at 1e-3.

    Later ones take the optimizer's rate. The change lies between 0.16.9 and 0.18.9, and releases
    between those are given the benefit of the doubt.
    """
    used = effective.optimizer(setup)
    lr: Value[float] = used.value.lr if isinstance(used, Known) else Absent()
    if _config_scheduler_name(setup) == "WarmupLR" and holds(
        absent(setup.deepspeed["scheduler.params.warmup_max_lr"]),
        matches(lr, lambda rate: rate != 1e-3),
    ):
        yield Violation(
            f"On this release WarmupLR rises to 1e-3, not to the optimizer's {known(lr):g}, and "
            "nothing fails.",
            f"set scheduler.params.warmup_max_lr to {known(lr):g}.",
            [*label(setup.config_schedule, "the scheduler"), *label(lr, "the rate that is lost")],
            autofix=in_config(setup, "scheduler.params.warmup_max_lr", known(lr)),
        )


@rule("error", "deepspeed", fixes="unsafe")
def schedule_ends_early(setup: Setup) -> Iterator[Violation]:
    """The schedule reaches its floor before the job's last step, and stays there.

    It is reported where Lightning's `max_steps` gives the length of the job.
    """
    total, max_steps = (
        setup.deepspeed.integer("scheduler.params.total_num_steps"),
        setup.arguments.integer("max_steps"),
    )
    if (
        setup.framework == "lightning"
        and _config_scheduler_name(setup)
        and isinstance(total, Known)
        and isinstance(max_steps, Known)
        and total.value < max_steps.value
    ):
        yield Violation(
            f"The schedule ends after {total.value} steps, and the job runs for {max_steps.value}. "
            "The rest train at a rate of about 0.",
            f"set total_num_steps to {max_steps.value}.",
            [*label(total, "the schedule's length"), *label(max_steps, "the job's length")],
            autofix=change(total, "total_num_steps", max_steps.value),
        )


@rule("warning", "deepspeed")
def config_scheduler_unused(setup: Setup) -> Iterator[Violation]:
    """A scheduler from the code displaces the config's."""
    if (
        (
            setup.framework in ("deepspeed", "lightning", "fabric")
            and present(setup.config_schedule) is True
        )
        and not effective.uses_config_schedule(setup)
        and holds(matches(setup.scheduler_count))
    ):
        yield Violation(
            f"The code gives a scheduler, so the config's {known(setup.config_schedule).name} "
            "is never built.",
            "keep one.",
            [
                *label(setup.config_schedule, "ignored"),
                *label(setup.scheduler_count, "used"),
                config_label(setup),
            ],
        )
