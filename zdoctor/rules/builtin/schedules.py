"""Rules for the learning rate scheduler in a DeepSpeed config."""

from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.model import effective
from zdoctor.model.ranges import is_usable
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Value
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import fix_typo, location_of, set_in_config, set_value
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
    """Return the type of the config's scheduler, or None if the job does not use it."""
    schedule = setup.config_schedule
    return (
        schedule.value.name
        if isinstance(schedule, Known) and effective.uses_config_schedule(setup)
        else None
    )


@rule("error", "deepspeed", fixes="safe")
def unknown_scheduler(setup: Setup) -> Iterator[Violation]:
    """The config's scheduler `type` is neither a DeepSpeed scheduler nor a torch scheduler."""
    valid = (
        [*facts("deepspeed")["schedulers"], *facts("torch")["schedulers"]]
        if _config_scheduler_name(setup)
        else []
    )
    if (name := _config_scheduler_name(setup)) and name not in valid:
        guess = nearest(name, valid)
        yield Violation(
            f"DeepSpeed has no scheduler {name}. It raises an AssertionError at initialization.",
            f"did you mean {guess}?"
            if guess
            else f"use one of {', '.join(facts('deepspeed')['schedulers'])}.",
            label(setup.config_schedule, "the type"),
            autofix=fix_typo(location_of(setup.config_schedule), "type", name, valid),
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def scheduler_parameter_missing(setup: Setup) -> Iterator[Violation]:
    """The config's scheduler is missing a required parameter, such as `total_num_steps`."""
    for key in (
        facts("deepspeed")["scheduler_requires"].get(name, ())
        if (name := _config_scheduler_name(setup))
        else ()
    ):
        if holds(absent(setup.deepspeed[f"scheduler.params.{key}"])):
            yield Violation(
                f"{name} needs {key}, which the config does not set. DeepSpeed raises a TypeError "
                "at initialization.",
                f"add {key} to scheduler.params.",
                [
                    *label(setup.config_schedule, "the scheduler"),
                    *label(setup.deepspeed["scheduler.params"], "its parameters"),
                ],
                autofix=conflicts.add_total_steps(setup) if key == "total_num_steps" else None,
            )


@rule("error", "deepspeed")
def torch_scheduler_under_zero(setup: Setup) -> Iterator[Violation]:
    """A torch scheduler in the config is given ZeRO's optimizer wrapper, and rejects it."""
    if (
        (name := _config_scheduler_name(setup))
        and name in facts("torch")["schedulers"]
        and holds(matches(setup.zero_stage))
    ):
        yield Violation(
            f"{name} is a torch scheduler, and does not accept ZeRO's optimizer wrapper. "
            "DeepSpeed raises a TypeError at initialization.",
            "build the scheduler in the code and pass it in, or use one of DeepSpeed's own.",
            [
                *label(setup.config_schedule, "the scheduler"),
                *label(setup.zero_stage, "ZeRO is on"),
            ],
        )


@rule("error", "deepspeed", since="deepspeed 0.19.3", fixes="safe")
def warmup_of_no_steps(setup: Setup) -> Iterator[Violation]:
    """`warmup_num_steps` is 0, which DeepSpeed rejects."""
    steps = setup.deepspeed.integer("scheduler.params.warmup_num_steps")
    if (_config_scheduler_name(setup) or "").startswith("Warmup") and equals(steps, 0) is True:
        yield Violation(
            "warmup_num_steps is 0. DeepSpeed raises a ValueError at initialization.",
            "set it to 1.",
            label(steps, "the value"),
            # Safe: the versions that accepted 0 treated it the same as 1.
            autofix=set_value(steps, "warmup_num_steps", 1, safe=True),
        )


@rule("warning", "deepspeed", until="deepspeed 0.17.2", fixes="unsafe")
def warmup_peak_left_to_default(setup: Setup) -> Iterator[Violation]:
    """On older DeepSpeed versions, `WarmupLR` without `warmup_max_lr` peaks at 1e-3.

    From DeepSpeed 0.17.2 on, it peaks at the optimizer's learning rate.
    """
    used = effective.optimizer(setup)
    lr: Value[float] = used.value.lr if isinstance(used, Known) else Absent()
    if _config_scheduler_name(setup) == "WarmupLR" and holds(
        absent(setup.deepspeed["scheduler.params.warmup_max_lr"]),
        matches(lr, lambda value: value != 1e-3 and is_usable("lr", value)),
    ):
        yield Violation(
            "In this DeepSpeed version, WarmupLR silently rises to its default of 1e-3, not to "
            f"the optimizer's learning rate of {known(lr):g}.",
            f"set scheduler.params.warmup_max_lr to {known(lr):g}.",
            [
                *label(setup.config_schedule, "the scheduler"),
                *label(lr, "the ignored learning rate"),
            ],
            autofix=set_in_config(setup, "scheduler.params.warmup_max_lr", known(lr)),
        )


@rule("error", "deepspeed", fixes="unsafe")
def schedule_ends_early(setup: Setup) -> Iterator[Violation]:
    """The schedule reaches its minimum learning rate before the job's last step, and stays there.

    It is reported when Lightning's `max_steps` gives the length of the job.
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
        and 0 < total.value < max_steps.value
    ):
        yield Violation(
            f"total_num_steps is {total.value} in the DeepSpeed config, but the Trainer's "
            f"max_steps is {max_steps.value}. The remaining steps train at a learning rate of "
            "about 0.",
            f"set total_num_steps to {max_steps.value}.",
            [*label(total, "the schedule's length"), *label(max_steps, "the job's length")],
            autofix=set_value(total, "total_num_steps", max_steps.value),
        )


@rule("warning", "deepspeed")
def config_scheduler_unused(setup: Setup) -> Iterator[Violation]:
    """A scheduler from the code replaces the one in the DeepSpeed config."""
    if (
        (
            setup.framework in ("deepspeed", "lightning", "fabric")
            and present(setup.config_schedule) is True
        )
        and not effective.uses_config_schedule(setup)
        and holds(matches(setup.scheduler_count))
    ):
        yield Violation(
            "The code provides a scheduler, so the DeepSpeed config's "
            f"{known(setup.config_schedule).name} is never built.",
            "remove the scheduler from the config, or from the code.",
            [
                *label(setup.config_schedule, "ignored"),
                *label(setup.scheduler_count, "used"),
                config_label(setup),
            ],
        )
