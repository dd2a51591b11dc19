"""Rules for a DeepSpeed optimizer that is unknown, missing, or not what it appears to be."""

from collections.abc import Iterator

from zdoctor.facts import facts
from zdoctor.model import effective
from zdoctor.model.autofix import autofix, move
from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known
from zdoctor.rules.autofix.base import fix_typo, location_of, set_in_config
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
    version_at_least,
)

_ONE_BIT = ("onebitadam", "onebitlamb", "zerooneadam")
_ONE_BIT_REMOVED_IN = "deepspeed 0.19.7"
# These update each element independently, so ZeRO's flat shards do not change their results.
_ELEMENTWISE = ("SGD", "ASGD", "RMSprop", "Rprop", "Adadelta", "Adamax", "NAdam", "RAdam")


def _is_known(name: str) -> bool:
    return name.lower() in facts("deepspeed")["optimizers"] or name in facts("torch")["optimizers"]


@rule("error", "deepspeed", fixes="safe")
def unknown_optimizer(setup: Setup) -> Iterator[Violation]:
    """The config's optimizer `type` is neither a DeepSpeed optimizer nor a class in `torch.optim`.

    DeepSpeed's own names are case-insensitive, but torch's must match exactly. The 1-bit optimizers
    were removed in DeepSpeed 0.19.7.
    """
    if not (
        effective.uses_config_optimizer(setup)
        and holds(matches(setup.config_optimizer, lambda o: not _is_known(o.name)))
    ):
        return
    name, labels = (
        known(setup.config_optimizer).name,
        label(setup.deepspeed["optimizer.type"], "the type"),
    )
    if name.lower() not in _ONE_BIT:
        guess = nearest(name, facts("torch")["optimizers"])
        fix = (
            f"did you mean {guess}?" if guess else "use AdamW, or build the optimizer in the code."
        )
        yield Violation(
            f"DeepSpeed has no optimizer {name}. It raises an AssertionError at initialization.",
            fix,
            labels,
            autofix=fix_typo(
                location_of(setup.deepspeed["optimizer.type"]),
                "type",
                name,
                facts("torch")["optimizers"],
            ),
        )
    elif version_at_least(setup, _ONE_BIT_REMOVED_IN):
        yield Violation(
            f"{name} was removed in {_ONE_BIT_REMOVED_IN}. DeepSpeed raises an error at "
            "initialization.",
            "use AdamW or Lamb.",
            labels,
            since=_ONE_BIT_REMOVED_IN,
        )


@rule("error", "deepspeed", fixes="safe or unsafe")
def untested_optimizer(setup: Setup) -> Iterator[Violation]:
    """ZeRO rejects optimizers other than Adam and a few more, unless the config allows them.

    Transformers and Accelerate automatically allow an optimizer that the code builds, and so does
    the config that Lightning generates. A config that you write must set
    `zero_allow_untested_optimizer`.
    """
    used, from_config = effective.optimizer(setup), effective.uses_config_optimizer(setup)
    if not isinstance(used, Known) or not (
        from_config or setup.framework in ("deepspeed", "lightning", "fabric")
    ):
        return
    name = used.value.name
    is_from_torch = name in facts("torch")["optimizers"] if from_config else used.value.is_torchs
    is_untested = name.lower() == "lamb" or (
        is_from_torch and name not in (*facts("deepspeed")["zero_optimizers"], "Muon")
    )
    allows = setup.deepspeed["zero_allow_untested_optimizer"]
    if is_untested and holds(
        on(setup, "deepspeed"), matches(setup.zero_stage), absent(allows) or equals(allows, False)
    ):
        yield Violation(
            f"{name} is not among the optimizers that ZeRO has been tested with. DeepSpeed raises "
            "an AssertionError at initialization.",
            'add "zero_allow_untested_optimizer": true to the DeepSpeed config.',
            [
                *label(used, "the optimizer"),
                *label(setup.zero_stage, "ZeRO is on"),
                config_label(setup),
            ],
            autofix=set_in_config(
                setup, "zero_allow_untested_optimizer", True, safe=name in _ELEMENTWISE
            ),
        )


@rule("error", "deepspeed")
def optimizer_missing(setup: Setup) -> Iterator[Violation]:
    """The job trains with DeepSpeed, but neither the config nor the code provides an optimizer.

    ESPnet never passes the `optim` setting of its YAML config to DeepSpeed.
    """
    none_in_code = setup.framework == "deepspeed" and isinstance(setup.code_optimizer, Absent)
    if (
        (none_in_code or setup.framework == "espnet")
        and setup.trains
        and setup.deepspeed.at
        and holds(absent(setup.deepspeed["optimizer"]))
    ):
        yield Violation(
            "The DeepSpeed config has no optimizer, and none is passed to deepspeed.initialize. "
            "DeepSpeed raises an AssertionError no later than the first backward pass.",
            'add an "optimizer" block to the DeepSpeed config.',
            [
                (setup.deepspeed.at, "the config"),
                config_label(setup),
                *label(setup.engine, "DeepSpeed starts here"),
            ],
        )


@rule("note", "deepspeed")
def adam_decays_as_adamw(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed's `Adam` applies `weight_decay` as AdamW does, unlike `torch.optim.Adam`."""
    config = setup.deepspeed
    decay = config.number("optimizer.params.weight_decay")
    is_adam = matches(config.text("optimizer.type"), lambda name: name.lower() == "adam")
    if (
        is_adam is True
        and matches(decay) is True
        and absent(config["optimizer.params.adam_w_mode"]) is True
    ):
        yield Violation(
            "DeepSpeed's Adam applies decoupled weight decay, as AdamW does. It does not add the "
            "decay to the gradient, as torch.optim.Adam does.",
            'set the type to "AdamW" if that is intended, or add "adam_w_mode": false.',
            label(decay, "the weight decay"),
        )


@rule("error", "deepspeed", fixes="safe")
def clipping_in_optimizer(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed rejects `max_grad_norm` in the optimizer's `params`."""
    value = setup.deepspeed["optimizer.params.max_grad_norm"]
    if effective.uses_config_optimizer(setup) and present(value) is True:
        yield Violation(
            "max_grad_norm is set in optimizer.params. DeepSpeed raises a ValueError at "
            "initialization.",
            'use "gradient_clipping" at the top level.',
            label(value, "the key"),
            autofix=autofix(
                "move max_grad_norm to gradient_clipping",
                move(location_of(value), "optimizer.params.max_grad_norm", "gradient_clipping"),
                safe=True,
            ),
        )


@rule("warning", "deepspeed")
def config_optimizer_unused(setup: Setup) -> Iterator[Violation]:
    """An optimizer that is passed to `deepspeed.initialize` replaces the one in the config.

    It is reported when the two have different learning rates.
    """
    code, config = setup.code_optimizer, setup.config_optimizer
    if (
        setup.framework in ("deepspeed", "fabric")
        and isinstance(code, Known)
        and isinstance(config, Known)
    ):
        used, ignored = code.value.lr, config.value.lr
        if isinstance(ignored, Known) and (
            isinstance(used, Absent) or (isinstance(used, Known) and used.value != ignored.value)
        ):
            yield Violation(
                f"The code passes its own {code.value.name}, so the DeepSpeed config's optimizer "
                f"and its learning rate of {ignored.value:g} are ignored.",
                "remove the optimizer from the DeepSpeed config, or do not pass one from the code.",
                [
                    *label(config, "ignored"),
                    *label(ignored, "the ignored learning rate"),
                    *label(code, "used"),
                ],
            )
