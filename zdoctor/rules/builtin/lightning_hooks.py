"""Rules for LightningModule hooks, most of which work on one device but not on several."""

from collections.abc import Iterator
from typing import cast

from zdoctor.model.setup import Setup
from zdoctor.rules.base import (
    Violation,
    absent,
    either,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    present,
    rule,
)


@rule("error", "lightning")
def training_step_returns_none(setup: Setup) -> Iterator[Violation]:
    """`training_step` skips a batch by returning None, which works on one device only."""
    skip = setup.trait("step-returns-none")
    if holds(present(skip), either(matches(setup.is_distributed), on(setup, "deepspeed"))):
        yield Violation(
            "training_step can return None. With several ranks, or under DeepSpeed, Lightning "
            "raises an error when that happens.",
            "return a loss that is zero but depends on the model, such as output.sum() * 0.",
            label(skip, "can return None here"),
        )


@rule("error", "lightning")
def state_set_in_prepare_data(setup: Setup) -> Iterator[Violation]:
    """`prepare_data` sets an attribute that later hooks read, but runs on one rank per node."""
    state = setup.trait("state-from-prepare-data")
    is_called_by_all = any(
        all(guard.ranks == "all" for guard in call.guards) for call in setup.calls("prepare_data")
    )
    if not is_called_by_all and holds(present(state), matches(setup.is_distributed)):
        name, is_missing = cast("tuple[str, bool]", known(state))
        effect = "crash when they read it" if is_missing else "continue with its previous value"
        yield Violation(
            f"self.{name} gets its value in prepare_data, which the other ranks never run. They "
            f"{effect}.",
            "set it in setup(), and use prepare_data only to download and write files.",
            label(state, "set here", "read here"),
            "error" if is_missing else "warning",
        )


@rule("error", "lightning")
def configure_model_rebuilds(setup: Setup) -> Iterator[Violation]:
    """`configure_model` builds new layers on every call, and runs again for `test` after `fit`."""
    rebuilt = setup.trait("rebuilds-model")
    for action in setup.did("evaluate") if setup.trains else ():
        if not action.details.get("loads", True) and holds(present(rebuilt)):
            yield Violation(
                f"configure_model runs again for {action.name}, and replaces the trained layers "
                "with fresh ones. The results are those of an untrained model.",
                "return early from configure_model if the layers already exist.",
                [*label(rebuilt, "built here"), (action.at, "run again here")],
            )


@rule("warning", "lightning")
def optimizer_step_per_micro_batch(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `optimizer_step` is called for every batch, not once per update.

    DeepSpeed accumulates the gradients itself. Code that is added to the hook, such as a moving
    average of the weights, therefore runs once per accumulation step, which is too often.
    """
    work = setup.trait("works-after-optimizer-step")
    if holds(
        present(work),
        is_lightning_deepspeed(setup),
        matches(setup.accumulation, lambda steps: steps > 1),
    ):
        yield Violation(
            f"Under DeepSpeed, optimizer_step runs {known(setup.accumulation)} times per weight "
            "update, so the code added to it also runs that often.",
            "run it only when (batch_idx + 1) % self.trainer.accumulate_grad_batches == 0.",
            [*label(work, "the added code"), *label(setup.accumulation, "gradient accumulation")],
        )


@rule("warning", "lightning")
def monitored_metric_not_synced(setup: Setup) -> Iterator[Violation]:
    """A callback monitors a metric that is logged without `sync_dist`, so it differs by rank."""
    for action in setup.did("call", "log"):
        monitor = next(
            (each for each in setup.monitored if each.name == action.details["metric"]), None
        )
        is_validation = "validation_step" in action.within and action.details["is_plain"]
        if monitor and is_validation and holds(matches(setup.is_distributed)):
            yield Violation(
                f"{monitor.name} is logged without sync_dist, so each rank has its own value. The "
                "callback that monitors it decides from only part of the validation data.",
                "pass sync_dist=True.",
                [(action.at, "logged here"), (monitor.at, "monitored here")],
            )


@rule("error", "lightning")
def manual_optimization_refuses_setting(setup: Setup) -> Iterator[Violation]:
    """The Trainer rejects gradient clipping and accumulation under manual optimization."""
    manual = setup.trait("manual-optimization")
    for name, default, instead in (
        ("gradient_clip_val", 0, "call self.clip_gradients"),
        ("accumulate_grad_batches", 1, "accumulate the gradients"),
    ):
        value = setup.arguments.number(name)
        if holds(present(manual), matches(value, float(default).__lt__)):
            yield Violation(
                f"The Trainer sets {name}, but the LightningModule uses manual optimization. "
                "Lightning raises a MisconfigurationException when fit starts.",
                f"remove it, and {instead} in training_step.",
                [*label(value, "the setting"), *label(manual, "manual optimization")],
            )


@rule("error", "lightning", since="lightning 2.0")
def several_optimizers_need_manual(setup: Setup) -> Iterator[Violation]:
    """Lightning 2 supports several optimizers only under manual optimization."""
    count = setup.optimizer_count
    if (
        (setup.framework == "lightning" and matches(count, lambda n: n > 1) is True)
        and "training_step" in setup.hooks
        and on(setup, "deepspeed") is False
        and holds(
            absent(setup.trait("manual-optimization")),
            absent(setup.uses("automatic_optimization=False")),
        )
    ):
        yield Violation(
            f"configure_optimizers returns {known(count)} optimizers, but the module uses "
            "automatic optimization. Lightning raises a RuntimeError when fit starts.",
            "set self.automatic_optimization = False, and step the optimizers in training_step.",
            [*label(count, "the optimizers"), (setup.hooks["training_step"], "the step")],
        )
