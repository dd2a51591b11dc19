"""Gradient clipping that is refused, ignored or computed wrongly."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.rules.autofix.base import add_beside, change, drop, place
from zdoctor.rules.base import (
    Violation,
    absent,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    present,
    rule,
)


@rule("error", "lightning", fixes="unsafe")
def fsdp_norm_clipping(setup: Setup) -> Iterator[Violation]:
    """Lightning refuses to clip gradients by norm under FSDP.

    Each rank holds only a shard of the gradients, and Lightning's FSDP plugin cannot work out
    their global norm. It raises at the first optimizer step, under every precision. Norm is the
    default algorithm, so `gradient_clip_val` alone is enough. A module whose
    `configure_gradient_clipping` clips in its own way is not reported.
    """
    if holds(
        setup.framework == "lightning",
        equals(setup.engine, "fsdp"),
        matches(setup.clip_value, lambda value: value > 0),
        equals(setup.clip_algorithm, "norm"),
    ):
        yield Violation(
            f"Gradients are clipped to a norm of {known(setup.clip_value):g} under FSDP. Lightning "
            "raises a MisconfigurationException at the first optimizer step, under any precision.",
            'set gradient_clip_algorithm to "value"; or, to keep the norm, override '
            "configure_gradient_clipping and call self.trainer.model.clip_grad_norm_ there.",
            [
                *label(setup.clip_value, "the clipping"),
                *label(setup.clip_algorithm, "by norm"),
                *label(setup.engine, "the strategy is FSDP"),
            ],
            autofix=change(setup.clip_algorithm, "gradient_clip_algorithm", "value")
            if place(setup.clip_algorithm)
            else add_beside(
                setup.clip_value, "gradient_clip_val", "gradient_clip_algorithm", "value"
            ),
        )


@rule("error", "lightning", fixes="safe or unsafe")
def deepspeed_value_clipping(setup: Setup) -> Iterator[Violation]:
    """Lightning refuses to clip gradients by value under DeepSpeed.

    DeepSpeed does the clipping itself, and only by norm. Lightning raises as `fit` sets up, even
    when no `gradient_clip_val` is given.
    """
    if holds(is_lightning_deepspeed(setup), equals(setup.clip_algorithm, "value")):
        yield Violation(
            "Gradients are clipped by value under DeepSpeed, which clips only by norm. Lightning "
            "raises a MisconfigurationException as fit starts.",
            'set gradient_clip_algorithm to "norm", or remove it.',
            [
                *label(setup.clip_algorithm, "by value"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
            autofix=change(
                setup.clip_algorithm,
                "gradient_clip_algorithm",
                "norm",
                safe=matches(setup.clip_value) is False,
            ),
        )


@rule("error", "lightning", fixes="unsafe")
def config_clipping_overrides_trainer(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config's `gradient_clipping` beats `gradient_clip_val`, even as 0."""
    used, asked = setup.deepspeed.number("gradient_clipping"), setup.clip_value
    if (
        setup.framework == "lightning"
        and isinstance(used, Known)
        and isinstance(asked, Known)
        and used.value != asked.value
    ):
        yield Violation(
            f"gradient_clip_val is {asked.value:g}, but the DeepSpeed config's {used.value:g} is "
            "used, and nothing fails.",
            "remove gradient_clipping from the DeepSpeed config.",
            [*label(asked, "ignored"), *label(used, "used")],
            autofix=drop(used, "gradient_clipping"),
        )


@rule("warning", "deepspeed")
def clipping_call_has_no_effect(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed only the engine clips, by the config's `gradient_clipping`.

    `accelerator.clip_grad_norm_` does nothing there, Lightning never calls
    `configure_gradient_clipping`, and from stage 2 on torch's own function finds no gradients. A
    call that asks for what the config does anyway is not reported.
    """
    used, asked = setup.deepspeed.number("gradient_clipping"), setup.clip_value
    places = [(action.at, "has no effect") for action in setup.did("clip", "accelerator-norm")]
    if matches(setup.zero_stage, lambda stage: stage > 1) is True:
        places += [(action.at, "has no effect") for action in setup.did("clip", "torch")]
    is_met = isinstance(used, Known) and not (
        isinstance(asked, Known) and asked.value != used.value
    )
    if setup.framework == "lightning":
        is_met = matches(used) is True or matches(asked) is True
        places += [
            (at, "never called")
            for name, at in setup.hooks.items()
            if name == "configure_gradient_clipping"
        ]
    if places and not is_met and holds(on(setup, "deepspeed"), present(setup.zero_stage)):
        where = (
            "gradient_clip_val on the Trainer"
            if setup.framework == "lightning"
            else "gradient_clipping in the DeepSpeed config"
        )
        yield Violation(
            "Under DeepSpeed this clips nothing. The engine clips by its own setting, or not at "
            "all, and nothing fails.",
            f"set {where}.",
            [places[0], *label(used, "used"), *label(setup.engine, "DeepSpeed")],
        )


@rule("error", "accelerate")
def clipping_call_refused(setup: Setup) -> Iterator[Violation]:
    """The engine refuses this way of clipping.

    Accelerate refuses `clip_grad_value_` under DeepSpeed and FSDP1, and Fabric refuses
    `clip_gradients` under DeepSpeed.
    """
    for action in setup.did("clip", "accelerator-value", "fabric"):
        if holds(
            on(setup, "deepspeed") if action.name == "fabric" else on(setup, "deepspeed", "fsdp")
        ):
            yield Violation(
                "This engine does not offer this clipping. The call raises at the first step.",
                "set gradient_clipping in the DeepSpeed config."
                if known(setup.engine) == "deepspeed"
                else "use clip_grad_norm_.",
                [(action.at, "the call"), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def fsdp_local_clipping(setup: Setup) -> Iterator[Violation]:
    """Torch's `clip_grad_norm_` sees only this rank's shard under FSDP1.

    Each rank then scales its part by another factor. Under FSDP2 the same call is right.
    """
    for action in setup.did("clip", "torch"):
        if holds(
            on(setup, "fsdp"),
            matches(setup.is_distributed),
            matches(setup.fsdp_sharding, "NO_SHARD".__ne__),
        ):
            right = {"accelerate": "accelerator.clip_grad_norm_", "fabric": "fabric.clip_gradients"}
            yield Violation(
                "Under FSDP this takes the norm of one rank's shard, not of the gradient. Each "
                "rank clips too little, and differently, and nothing fails.",
                f"use {right.get(setup.framework or '', 'model.clip_grad_norm_')}.",
                [(action.at, "the call"), *label(setup.engine, "FSDP")],
            )


@rule("error", "lightning")
def fused_optimizer_clipping(setup: Setup) -> Iterator[Violation]:
    """In mixed precision, Lightning refuses to clip for a fused optimizer."""
    is_fused = matches(setup.code_optimizer, lambda optimizer: optimizer.options.get("fused"))
    is_mixed = matches(setup.precision, lambda name: name.endswith("-mixed"))
    if (
        setup.framework == "lightning"
        and is_fused is True
        and holds(matches(setup.clip_value), is_mixed, on(setup, "ddp", "other"))
    ):
        yield Violation(
            "The optimizer is fused, and unscales the gradients itself, so Lightning cannot clip "
            "them. It raises a RuntimeError at the first step.",
            "remove fused=True.",
            [
                *label(setup.code_optimizer, "the optimizer"),
                *label(setup.clip_value, "the clipping"),
            ],
        )


@rule("note", "deepspeed", since="deepspeed 0.19.3")
def clipping_on_by_default(setup: Setup) -> Iterator[Violation]:
    """Without `gradient_clipping`, DeepSpeed clips at 1.0, where earlier releases did not clip."""
    if (
        setup.framework in ("deepspeed", "espnet")
        and setup.trains
        and setup.deepspeed.at
        and absent(setup.deepspeed["gradient_clipping"]) is True
    ):
        yield Violation(
            "The config has no gradient_clipping, so this release clips the gradients to a "
            "norm of 1.0.",
            "state it: 1.0 to keep that, or 0 for no clipping.",
            [(setup.deepspeed.at, "the config")],
        )
