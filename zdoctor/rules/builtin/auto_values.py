"""Rules that compare the Trainer's arguments with the DeepSpeed config that they fill in."""

import math
from collections.abc import Iterator

from zdoctor.model.ranges import is_usable
from zdoctor.model.settings import Settings, number
from zdoctor.model.setup import AutoValue, Setup
from zdoctor.model.values import Absent, Known, Unknown
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import location_of, remove_key, set_in_config
from zdoctor.rules.base import (
    Violation,
    config_label,
    known,
    label,
    matches,
    present,
    rule,
    version_at_least,
)

_OPTIMIZER = "optimizer.params."

# Accelerate's plugin fills the keys for these arguments, and does not require them to match.
_FILLED_BY_ACCELERATE = ("", "gradient_clipping", "zero_stage", "the model's hidden size")


def _trainer_auto_values(setup: Setup) -> list[AutoValue]:
    """Return the config keys that the Trainer fills from its arguments, one entry per key."""
    if setup.framework != "transformers":
        return []
    return list({fill.key: fill for fill in setup.fills if _is_trainers(setup, fill)}.values())


def _is_trainers(setup: Setup, fill: AutoValue) -> bool:
    if fill.argument == "gradient_accumulation_steps":
        # Accelerate's plugin has an option of the same name.
        return fill.asked == setup.arguments[fill.argument]
    return fill.argument not in _FILLED_BY_ACCELERATE and not fill.key.startswith("zero_")


def _is_set_by_user(fill: AutoValue) -> bool:
    """Return whether the user set the argument, as opposed to leaving it at its default."""
    return isinstance(fill.asked, Known) and fill.asked.at is not None


def _config_name(setup: Setup, fill: AutoValue) -> str:
    """Name what gave the key its value. Accelerate's options fill it before the Trainer looks."""
    options = setup.launcher.options if setup.launcher else Settings()
    at = location_of(fill.written)
    if at and at == location_of(options[fill.key]):
        is_flag = setup.accelerate.at is None or at.path != setup.accelerate.at.path
        return "the flags of accelerate launch" if is_flag else "the Accelerate config"
    return "the DeepSpeed config"


def _values_equal(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-12)
    return one == other


@rule("error", "transformers", fixes="unsafe")
def config_disagrees_with_arguments(setup: Setup) -> Iterator[Violation | Unknown]:
    """A value in the DeepSpeed config differs from the corresponding training argument.

    The Trainer compares the batch sizes, gradient clipping, optimizer and scheduler parameters and
    precision with `TrainingArguments`, including arguments that are left at their defaults. On a
    mismatch it raises in `train`, after the model has loaded.
    """
    for fill in _trainer_auto_values(setup):
        if not isinstance(fill.written, Known) or (
            fill.key.startswith("train_micro") and matches(setup.arguments["auto_find_batch_size"])
        ):
            continue
        if isinstance(fill.asked, Unknown):
            yield fill.asked
        elif isinstance(fill.asked, Known) and not _values_equal(
            fill.written.value, fill.asked.value
        ):
            config = _config_name(setup, fill)
            is_flag = "flags" in config
            change = f"remove {fill.key} from" if is_flag else f'set {fill.key} to "auto" in'
            yield Violation(
                f"{fill.key} is {fill.written.value!r} in {config}, but {fill.argument} is "
                f"{fill.asked.value!r}{'' if fill.asked.at else ' (the default)'} in "
                "TrainingArguments. The Trainer raises a ValueError after the model has loaded.",
                f"{change} {config}, and set the value with {fill.argument} in TrainingArguments.",
                [
                    *label(fill.written, f"the value in {config}"),
                    *label(fill.asked, "the value in TrainingArguments"),
                    config_label(setup),
                ],
                autofix=conflicts.defer_to_trainer(setup, fill),
            )


@rule("error", "transformers", fixes="unsafe")
def clipping_not_passed_on(setup: Setup) -> Iterator[Violation]:
    """`max_grad_norm` is ignored, because the DeepSpeed config has no `gradient_clipping` key.

    The Trainer passes `max_grad_norm` to DeepSpeed only through that key. Without it, DeepSpeed's
    default applies: a norm of 1.0 from version 0.19.3, and no clipping in earlier versions.
    """
    for fill in _trainer_auto_values(setup):
        if (
            fill.key == "gradient_clipping"
            and isinstance(fill.written, Absent)
            and isinstance(fill.asked, Known)
        ):
            default = 1.0 if version_at_least(setup, "deepspeed 0.19.3") else 0.0
            if number(fill.asked.value) != default:
                yield Violation(
                    f"max_grad_norm is {fill.asked.value} in TrainingArguments, but the DeepSpeed "
                    "config has no gradient_clipping key to receive it. The job silently "
                    f"{'clips at 1.0' if default else 'does not clip'}.",
                    'add "gradient_clipping": "auto" to the DeepSpeed config.',
                    [
                        *label(fill.asked, "the ignored value"),
                        config_label(setup),
                        (setup.deepspeed.at, "the DeepSpeed config"),
                    ],
                    "error" if _is_set_by_user(fill) else "warning",
                    autofix=set_in_config(setup, fill.key, "auto"),
                )


@rule("error", "transformers", fixes="unsafe")
def optimizer_argument_not_passed_on(setup: Setup) -> Iterator[Violation]:
    """A training argument is ignored, because the DeepSpeed config's optimizer has no key for it.

    The Trainer fills only the keys that are listed in `optimizer.params`. Without `lr`, for
    example, the job trains at DeepSpeed's default learning rate of 1e-3, whatever `learning_rate`
    is.
    """
    for fill in _trainer_auto_values(setup) if present(setup.config_optimizer) is True else ():
        name = fill.key.removeprefix(_OPTIMIZER)
        if (
            fill.key.startswith(_OPTIMIZER)
            and isinstance(fill.written, Absent)
            and matches(fill.asked) is True
        ):
            schedule_sets_lr = (
                name == "lr"
                and present(setup.deepspeed["scheduler.params.warmup_max_lr"]) is not False
            )
            is_default = known(fill.asked) in (1e-8, [0.9, 0.999]) or (
                name == "lr" and known(fill.asked) == 1e-3
            )
            if not (schedule_sets_lr or is_default):
                yield Violation(
                    f"{fill.argument} is {known(fill.asked)} in TrainingArguments, but "
                    f"optimizer.params in the DeepSpeed config has no {name} key to receive it. "
                    "The job silently uses DeepSpeed's default.",
                    f'add "{name}": "auto" to optimizer.params in the DeepSpeed config.',
                    [
                        *label(setup.config_optimizer, "the DeepSpeed config's optimizer"),
                        *label(setup.deepspeed["optimizer.params"], "the optimizer's params"),
                        *label(fill.asked, "the ignored value"),
                    ],
                    "error" if name in ("lr", "weight_decay") else "warning",
                    autofix=set_in_config(setup, fill.key, "auto")
                    if is_usable(name, known(fill.asked))
                    else None,
                )


@rule("note", "transformers")
def config_optimizer_decays_everything(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config's optimizer also applies weight decay to biases and norm layers.

    The optimizer that the Trainer builds excludes those parameters, so the job trains differently
    than it would without the config's `optimizer` block.
    """
    for fill in _trainer_auto_values(setup) if present(setup.config_optimizer) is True else ():
        if (
            fill.key == f"{_OPTIMIZER}weight_decay"
            and not isinstance(fill.written, Absent)
            and matches(fill.asked) is True
        ):
            yield Violation(
                "The optimizer in the DeepSpeed config applies a weight decay of "
                f"{known(fill.asked)} to every parameter. The Trainer's own optimizer would "
                "exclude biases and norm layers.",
                "remove the optimizer block from the DeepSpeed config, to get the same weight "
                "decay as without DeepSpeed.",
                [
                    *label(setup.config_optimizer, "the optimizer"),
                    *label(fill.asked, "the weight decay"),
                ],
            )


@rule("warning", "transformers", fixes="unsafe")
def config_overrides_argument(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config's optimizer or scheduler overrides `optim` or `lr_scheduler_type`.

    The training argument is silently ignored. This is not reported if both name the same kind of
    optimizer or scheduler.
    """
    equivalent_schedulers = {
        "linear": "WarmupDecayLR",
        "cosine": "WarmupCosineLR",
        "constant_with_warmup": "WarmupLR",
    }
    optimizer, schedule = (
        setup.deepspeed.text("optimizer.type"),
        setup.deepspeed.text("scheduler.type"),
    )
    for argument, used in (
        (("optim", optimizer), ("lr_scheduler_type", schedule))
        if setup.framework == "transformers"
        else ()
    ):
        asked = setup.arguments.text(argument)
        if isinstance(asked, Known) and asked.at and isinstance(used, Known):
            is_adam = (
                asked.value.startswith(("adamw_torch", "adamw_hf")) and "adam" in used.value.lower()
            )
            if (
                not is_adam
                and used.value.lower()
                != equivalent_schedulers.get(asked.value, asked.value).lower()
            ):
                block = "optimizer" if argument == "optim" else "scheduler"
                yield Violation(
                    f"{argument} is {asked.value} in TrainingArguments, but {block}.type is "
                    f"{used.value} in the DeepSpeed config. The job silently uses {used.value}.",
                    f"remove the {block} from the DeepSpeed config.",
                    [*label(asked, "the ignored value"), *label(used, "the value that is used")],
                    autofix=remove_key(setup.deepspeed[block], block),
                )
