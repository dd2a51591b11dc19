"""Rules for which optimizer and learning rate a job really uses, and which DeepSpeed rejects."""

import math
from collections.abc import Iterator

from zdoctor.model import effective
from zdoctor.model.ranges import is_usable
from zdoctor.model.setup import Optimizer, Setup
from zdoctor.model.values import Absent, Known, Unknown
from zdoctor.rules.autofix.base import remove_key, set_in_config
from zdoctor.rules.base import (
    Violation,
    config_label,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    present,
    rule,
)

_DEEPSPEED_DEFAULT_LR = 1e-3
_KERNEL_OPTIONS = {"fused", "foreach"}


@rule("error", "lightning", fixes="unsafe")
def config_optimizer_overrides_module(setup: Setup) -> Iterator[Violation]:
    """An optimizer in the config replaces the one from `configure_optimizers`.

    If the DeepSpeed config has an `optimizer` block, Lightning never calls `configure_optimizers`.
    The module's learning rate, parameter groups and scheduler are lost, with only an info message
    in the log. The finding is an error if the learning rates differ or a scheduler is lost, and
    nothing is reported if the two optimizers agree.

    A top-level `optimizer` in a LightningCLI config has the same effect. Lightning warns about that
    case, so it is reported as a warning.
    """
    if isinstance(setup.replaced_optimizer, Known) and isinstance(setup.code_optimizer, Known):
        replaced = setup.replaced_optimizer.value
        if not _is_equivalent(replaced, setup.code_optimizer.value):
            yield Violation(
                "LightningCLI replaces configure_optimizers with this optimizer, so the module's "
                f"{replaced.name}{_lr_suffix(replaced)} and any scheduler that it builds are "
                "never used.",
                "keep one: remove the optimizer from the config, or from the module.",
                [
                    *label(setup.code_optimizer, "used"),
                    *label(setup.replaced_optimizer, "never used"),
                ],
                "warning",
            )

    if not holds(is_lightning_deepspeed(setup), present(setup.config_optimizer)):
        return
    if isinstance(setup.code_optimizer, Absent):
        return
    used = known(setup.config_optimizer)
    if isinstance(used.lr, Absent) and "adam" in used.name.lower():
        used = used._replace(lr=Known(_DEEPSPEED_DEFAULT_LR))
    ignored, is_harmful = "whatever the module builds", False
    labels = [*label(setup.config_optimizer, "used"), *label(used.lr, "the learning rate in use")]
    if isinstance(setup.code_optimizer, Known):
        from_module = setup.code_optimizer.value
        has_scheduler = matches(setup.scheduler_count) is True
        if _is_equivalent(from_module, used) and equals(setup.scheduler_count, 0) is True:
            return
        ignored = f"the module's {from_module.name}{_lr_suffix(from_module)}"
        ignored += " and its scheduler" * has_scheduler
        is_harmful = _lrs_differ(from_module, used) or (
            has_scheduler and isinstance(setup.config_schedule, Absent)
        )
        labels += [
            *label(setup.code_optimizer, "never built"),
            *label(from_module.lr, "the ignored learning rate"),
        ]
    yield Violation(
        "The DeepSpeed config has an optimizer, so Lightning never calls configure_optimizers. "
        "From the first step, the job silently trains with the config's "
        f"{used.name}{_lr_suffix(used)} instead of {ignored}.",
        'remove "optimizer" from the DeepSpeed config, or move the module\'s settings into it.',
        [*labels, config_label(setup)],
        "error" if is_harmful else "warning",
        autofix=remove_key(setup.config_optimizer, "optimizer"),
    )


@rule("error", "lightning", fixes="unsafe")
def config_scheduler_overrides_lr(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config's scheduler replaces the optimizer's learning rate.

    `WarmupLR`, `WarmupDecayLR` and `OneCycle` write their own learning rate into the optimizer at
    every step. A peak far below the intended learning rate leaves the loss flat. `WarmupDecayLR`
    without `warmup_max_lr` peaks at 1e-3, whatever the optimizer's learning rate is. The finding is
    an error if the ignored learning rate is in the code, and a warning if both are in the config.
    """
    if not holds(
        equals(setup.engine, "deepspeed"),
        matches(setup.config_schedule, lambda schedule: present(schedule.peak)),
    ):
        return
    from_config = effective.uses_config_optimizer(setup)
    optimizer = effective.optimizer(setup)
    # If a scheduler from the code is used, the config's scheduler is never built.
    built = effective.uses_config_schedule(setup)
    schedule = known(setup.config_schedule)
    # `warmup-peak-left-to-default` reports the default that older versions give WarmupLR.
    if schedule.name == "WarmupLR" and isinstance(schedule.peak, Known) and not schedule.peak.at:
        return
    if not holds(
        built or equals(setup.scheduler_count, 0),
        present(schedule.peak),
        present(optimizer.value.lr) if isinstance(optimizer, Known) else present(optimizer),
    ):
        return
    lr = known(optimizer).lr
    peak, asked = known(schedule.peak), known(lr)
    # An optimizer's learning rate of 0 is a placeholder, which leaves the rate to the scheduler.
    if not is_usable("lr", asked):
        return
    is_default = isinstance(schedule.peak, Known) and schedule.peak.at is None
    # The Transformers Trainer itself raises if an explicit peak differs from its learning rate.
    if math.isclose(peak, asked) or (setup.framework == "transformers" and not is_default):
        return
    effect = " The loss may stay flat." if peak <= asked / 10 else ""
    yield Violation(
        f"The DeepSpeed config's {schedule.name} silently overwrites the learning rate at every "
        f"step: it peaks at {peak:g}{', its default' * is_default}, not at the optimizer's "
        f"{asked:g}.{effect}",
        f"set scheduler.params.{schedule.peak_key} to {asked:g}, or remove the scheduler from "
        "the config.",
        [
            *label(schedule.peak, "the learning rate in use"),
            *label(setup.config_schedule, "the scheduler"),
            *label(lr, "the ignored learning rate"),
            config_label(setup),
        ],
        "warning" if from_config else "error",
        autofix=set_in_config(
            setup,
            f"scheduler.params.{schedule.peak_key}",
            "auto" if setup.framework == "transformers" else asked,
        ),
    )


@rule("error", "lightning")
def deepspeed_multiple_optimizers(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, Lightning supports only one optimizer and one scheduler.

    The limit also applies under manual optimization.
    """
    # With an optimizer in the config, configure_optimizers is never called.
    if isinstance(setup.config_optimizer, Known):
        return
    for count, what in (
        (setup.optimizer_count, "optimizers"),
        (setup.scheduler_count, "schedulers"),
    ):
        if holds(
            is_lightning_deepspeed(setup),
            matches(count, lambda number: number > 1),
            isinstance(setup.config_optimizer, Absent) or present(setup.config_optimizer),
        ):
            yield Violation(
                f"configure_optimizers returns {known(count)} {what}, but DeepSpeed supports only "
                "one. Lightning raises a MisconfigurationException when fit starts.",
                "use one optimizer with parameter groups and at most one scheduler, or use DDP.",
                [*label(count, what), *label(setup.engine, "the strategy is DeepSpeed")],
            )
            return


@rule("error", "deepspeed", fixes="safe")
def offload_torch_optimizer(setup: Setup) -> Iterator[Violation]:
    """With optimizer offload, DeepSpeed rejects any optimizer from the code but its own CPU ones.

    Only `DeepSpeedCPUAdam` and `DeepSpeedCPULion` are accepted. `"zero_force_ds_cpu_optimizer":
    false` turns the check off. An optimizer that is defined in the config is never affected.
    """
    config_wins = setup.framework == "lightning" and present(setup.config_optimizer)
    if holds(
        # Transformers and Accelerate replace the optimizer themselves.
        setup.framework in ("deepspeed", "lightning", "fabric"),
        equals(setup.engine, "deepspeed"),
        matches(setup.offloads_optimizer),
        matches(setup.demands_cpu_optimizer),
        config_wins if isinstance(config_wins, Unknown) else not config_wins,
        equals(setup.code_optimizer_runs_on_cpu, False),
    ):
        optimizer = setup.code_optimizer
        name = optimizer.value.name if isinstance(optimizer, Known) else "another optimizer"
        yield Violation(
            f"The optimizer is offloaded to the CPU, but the code builds {name}. DeepSpeed raises "
            "a ZeRORuntimeException at initialization.",
            'use deepspeed.ops.adam.DeepSpeedCPUAdam, or put "zero_force_ds_cpu_optimizer": false '
            "in the DeepSpeed config.",
            [
                *label(setup.code_optimizer_runs_on_cpu, "the optimizer"),
                *label(setup.offloads_optimizer, "offload is turned on"),
                config_label(setup),
            ],
            autofix=set_in_config(setup, "zero_force_ds_cpu_optimizer", False, safe=True),
        )


def _lr_suffix(optimizer: Optimizer) -> str:
    return f" at lr {optimizer.lr.value:g}" if isinstance(optimizer.lr, Known) else ""


def _lrs_differ(one: Optimizer, other: Optimizer) -> bool:
    if isinstance(one.lr, Known) and isinstance(other.lr, Known):
        return not math.isclose(one.lr.value, other.lr.value)
    return False


def _is_equivalent(ignored: Optimizer, used: Optimizer) -> bool:
    """Return whether `used` has the algorithm, learning rate and options of `ignored`."""
    kinds = [
        each.name.lower().removeprefix("deepspeedcpu").removeprefix("fused")
        for each in (ignored, used)
    ]
    options = {key: value for key, value in ignored.options.items() if key not in _KERNEL_OPTIONS}
    return (
        kinds[0].rstrip("w") == kinds[1].rstrip("w")
        and not isinstance(ignored.lr, Unknown)
        and (isinstance(ignored.lr, Absent) or isinstance(used.lr, Known))
        and not _lrs_differ(ignored, used)
        and all(
            value is not None and used.options.get(key) == value for key, value in options.items()
        )
    )
