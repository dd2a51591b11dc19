"""The Trainer's arguments against the DeepSpeed config that they are filled into."""

import math
from collections.abc import Iterator

from zdoctor.model.settings import number
from zdoctor.model.setup import AutoValue, Setup
from zdoctor.model.values import Absent, Known, Unknown
from zdoctor.rules.autofix import owners
from zdoctor.rules.autofix.base import drop, in_config
from zdoctor.rules.base import (
    Violation,
    config_label,
    known,
    label,
    matches,
    present,
    released,
    rule,
)

_OPTIMIZER = "optimizer.params."

# Accelerate's plugin fills these, without demanding that they match.
_NOT_THE_TRAINERS = ("", "gradient_clipping", "zero_stage", "the model's hidden size")


def _fills(setup: Setup) -> list[AutoValue]:
    """The Trainer's own, which are the first for each key that it fills."""
    own = [
        f
        for f in setup.fills
        if f.argument not in _NOT_THE_TRAINERS and not f.key.startswith("zero_")
    ]
    return (
        list({f.key: f for f in own if f.argument != f.key or isinstance(f.asked, Known)}.values())
        if setup.framework == "transformers"
        else []
    )


def _is_stated(fill: AutoValue) -> bool:
    return isinstance(fill.asked, Known) and fill.asked.at is not None


def _same(one: object, other: object) -> bool:
    if isinstance(one, float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-12)
    return one == other


@rule("error", "transformers", fixes="unsafe")
def config_disagrees_with_arguments(setup: Setup) -> Iterator[Violation | Unknown]:
    """A value in the DeepSpeed config differs from the training argument for the same thing.

    The Trainer compares the batch sizes, clipping, the optimizer's and scheduler's parameters and
    the precision, its own defaults included. It raises in `train`, after the model has loaded.
    """
    for fill in _fills(setup):
        if not isinstance(fill.written, Known) or (
            fill.key.startswith("train_micro") and matches(setup.arguments["auto_find_batch_size"])
        ):
            continue
        if isinstance(fill.asked, Unknown):
            yield fill.asked
        elif isinstance(fill.asked, Known) and not _same(fill.written.value, fill.asked.value):
            yield Violation(
                f"{fill.key} is {fill.written.value!r}, and {fill.argument} is "
                f"{fill.asked.value!r}{'' if fill.asked.at else ', its default'}. The Trainer "
                "raises a ValueError once the model has loaded.",
                f'set {fill.key} to "auto", and the value in {fill.argument}.',
                [
                    *label(fill.written, "in the config"),
                    *label(fill.asked, "in the arguments"),
                    config_label(setup),
                ],
                autofix=owners.left_to_trainer(setup, fill),
            )


@rule("error", "transformers", fixes="unsafe")
def clipping_not_passed_on(setup: Setup) -> Iterator[Violation]:
    """`max_grad_norm` reaches DeepSpeed only through a `gradient_clipping` key, and there is none.

    DeepSpeed's default applies: 1.0 from 0.19.3, and no clipping before.
    """
    for fill in _fills(setup):
        if (
            fill.key == "gradient_clipping"
            and isinstance(fill.written, Absent)
            and isinstance(fill.asked, Known)
        ):
            default = 1.0 if released(setup, "deepspeed 0.19.3") else 0.0
            if number(fill.asked.value) != default:
                yield Violation(
                    f"max_grad_norm is {fill.asked.value}, but the DeepSpeed config has no "
                    "gradient_clipping to take it. The job "
                    f"{'clips at 1.0' if default else 'does not clip'}, and nothing fails.",
                    'add "gradient_clipping": "auto" to the DeepSpeed config.',
                    [
                        *label(fill.asked, "ignored"),
                        config_label(setup),
                        (setup.deepspeed.at, "the config"),
                    ],
                    "error" if _is_stated(fill) else "warning",
                    autofix=in_config(setup, fill.key, "auto"),
                )


@rule("error", "transformers", fixes="unsafe")
def optimizer_argument_not_passed_on(setup: Setup) -> Iterator[Violation]:
    """The config's optimizer lacks a key, so the training argument for it is ignored.

    Without `lr`, the job trains at DeepSpeed's 1e-3 whatever `learning_rate` says.
    """
    for fill in _fills(setup) if present(setup.config_optimizer) is True else ():
        name = fill.key.removeprefix(_OPTIMIZER)
        if (
            fill.key.startswith(_OPTIMIZER)
            and isinstance(fill.written, Absent)
            and matches(fill.asked) is True
        ):
            has_peak = (
                name == "lr"
                and present(setup.deepspeed["scheduler.params.warmup_max_lr"]) is not False
            )
            is_default = known(fill.asked) in (1e-8, [0.9, 0.999]) or (
                name == "lr" and known(fill.asked) == 1e-3
            )
            if not (has_peak or is_default):
                yield Violation(
                    f"{fill.argument} is {known(fill.asked)}, but the config's optimizer has no "
                    f"{name} to take it. DeepSpeed's default is used, and nothing fails.",
                    f'add "{name}": "auto" to optimizer.params.',
                    [
                        *label(setup.config_optimizer, "the optimizer"),
                        *label(setup.deepspeed["optimizer.params"], "its parameters"),
                        *label(fill.asked, "ignored"),
                    ],
                    "error" if name in ("lr", "weight_decay") else "warning",
                    autofix=in_config(setup, fill.key, "auto"),
                )


@rule("note", "transformers")
def config_optimizer_decays_everything(setup: Setup) -> Iterator[Violation]:
    """The config's optimizer decays biases and norms too, which the Trainer's own spares."""
    for fill in _fills(setup) if present(setup.config_optimizer) is True else ():
        if (
            fill.key == f"{_OPTIMIZER}weight_decay"
            and not isinstance(fill.written, Absent)
            and matches(fill.asked) is True
        ):
            yield Violation(
                f"The config's optimizer applies the weight decay of {known(fill.asked)} to every "
                "parameter. Without that block, the Trainer leaves out biases and norms.",
                "delete the config's optimizer block, to train as without DeepSpeed.",
                [*label(setup.config_optimizer, "the optimizer"), *label(fill.asked, "the decay")],
            )


@rule("warning", "transformers", fixes="unsafe")
def config_overrides_argument(setup: Setup) -> Iterator[Violation]:
    """The config's optimizer or scheduler displaces `optim` or `lr_scheduler_type`.

    It is not reported where both name the same kind.
    """
    kinds = {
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
            if not is_adam and used.value.lower() != kinds.get(asked.value, asked.value).lower():
                block = "optimizer" if argument == "optim" else "scheduler"
                yield Violation(
                    f"{argument} is {asked.value}, but the DeepSpeed config's {used.value} is "
                    "used in its place, and nothing fails.",
                    f"remove the {block} from the DeepSpeed config.",
                    [*label(asked, "ignored"), *label(used, "used")],
                    autofix=drop(setup.deepspeed[block], block),
                )
