"""Rules for gradient clipping that is rejected, ignored or computed incorrectly."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Known
from zdoctor.rules.autofix.base import add_beside, location_of, remove_key, set_value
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
    """Lightning does not support clipping gradients by norm under FSDP.

    Each rank holds only a shard of the gradients, and Lightning's FSDP plugin cannot compute their
    global norm. It raises at the first optimizer step, under every precision. Norm is the default
    algorithm, so setting `gradient_clip_val` alone triggers this. A module that implements its own
    clipping in `configure_gradient_clipping` is not reported.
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
                *label(setup.clip_value, "the clipping threshold"),
                *label(setup.clip_algorithm, "the clipping algorithm"),
                *label(setup.engine, "the strategy is FSDP"),
            ],
            autofix=set_value(setup.clip_algorithm, "gradient_clip_algorithm", "value")
            if location_of(setup.clip_algorithm)
            else add_beside(
                setup.clip_value, "gradient_clip_val", "gradient_clip_algorithm", "value"
            ),
        )


@rule("error", "lightning", fixes="safe or unsafe")
def deepspeed_value_clipping(setup: Setup) -> Iterator[Violation]:
    """Lightning does not support clipping gradients by value under DeepSpeed.

    DeepSpeed clips the gradients itself, and only by norm. Lightning raises when `fit` starts, even
    if `gradient_clip_val` is not set.
    """
    if holds(is_lightning_deepspeed(setup), equals(setup.clip_algorithm, "value")):
        yield Violation(
            'gradient_clip_algorithm is "value", but DeepSpeed clips only by norm. Lightning '
            "raises a MisconfigurationException when fit starts.",
            'set gradient_clip_algorithm to "norm", or remove it.',
            [
                *label(setup.clip_algorithm, "the clipping algorithm"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
            autofix=set_value(
                setup.clip_algorithm,
                "gradient_clip_algorithm",
                "norm",
                safe=matches(setup.clip_value) is False,
            ),
        )


@rule("error", "lightning", fixes="unsafe")
def config_clipping_overrides_trainer(setup: Setup) -> Iterator[Violation]:
    """`gradient_clipping` in the DeepSpeed config overrides Lightning's `gradient_clip_val`.

    The Trainer's value is silently ignored, even if the config's value is 0, which turns clipping
    off.
    """
    used, asked = setup.deepspeed.number("gradient_clipping"), setup.clip_value
    if (
        setup.framework == "lightning"
        and isinstance(used, Known)
        and isinstance(asked, Known)
        and used.value != asked.value
    ):
        yield Violation(
            f"gradient_clip_val is {asked.value:g} on the Trainer, but gradient_clipping is "
            f"{used.value:g} in the DeepSpeed config. The job silently uses {used.value:g}.",
            "remove gradient_clipping from the DeepSpeed config.",
            [*label(asked, "the Trainer's value"), *label(used, "the DeepSpeed config's value")],
            autofix=remove_key(used, "gradient_clipping"),
        )


@rule("warning", "deepspeed")
def clipping_call_has_no_effect(setup: Setup) -> Iterator[Violation]:
    """Gradient clipping in the training code has no effect under DeepSpeed.

    Only DeepSpeed itself clips, using `gradient_clipping` from its config.
    `accelerator.clip_grad_norm_` does nothing, Lightning never calls `configure_gradient_clipping`,
    and from ZeRO stage 2 on, torch's `clip_grad_norm_` finds no gradients. This is not reported if
    the config already clips as the code intends.
    """
    used, asked = setup.deepspeed.number("gradient_clipping"), setup.clip_value
    labels = [(action.at, "has no effect") for action in setup.did("clip", "accelerator-norm")]
    if matches(setup.zero_stage, lambda stage: stage > 1) is True:
        labels += [(action.at, "has no effect") for action in setup.did("clip", "torch")]
    already_clips = isinstance(used, Known) and not (
        isinstance(asked, Known) and asked.value != used.value
    )
    if setup.framework == "lightning":
        already_clips = matches(used) is True or matches(asked) is True
        labels += [
            (at, "never called")
            for name, at in setup.hooks.items()
            if name == "configure_gradient_clipping"
        ]
    if labels and not already_clips and holds(on(setup, "deepspeed"), present(setup.zero_stage)):
        where = (
            "gradient_clip_val on the Trainer"
            if setup.framework == "lightning"
            else "gradient_clipping in the DeepSpeed config"
        )
        yield Violation(
            "This clipping code silently has no effect under DeepSpeed. DeepSpeed clips according "
            "to its own gradient_clipping setting, or not at all.",
            f"set {where}.",
            [
                labels[0],
                *label(used, "the value that DeepSpeed uses"),
                *label(setup.engine, "the engine is DeepSpeed"),
            ],
        )


@rule("error", "accelerate")
def clipping_call_refused(setup: Setup) -> Iterator[Violation]:
    """A gradient clipping method is not supported under the job's engine.

    Accelerate's `clip_grad_value_` raises under DeepSpeed and FSDP1. Fabric's `clip_gradients`
    raises under DeepSpeed.
    """
    for action in setup.did("clip", "accelerator-value", "fabric"):
        if holds(
            on(setup, "deepspeed") if action.name == "fabric" else on(setup, "deepspeed", "fsdp")
        ):
            call = "clip_gradients" if action.name == "fabric" else "clip_grad_value_"
            engine = "DeepSpeed" if known(setup.engine) == "deepspeed" else "FSDP1"
            yield Violation(
                f"{call} is not supported under {engine}. The call raises at the first step.",
                "set gradient_clipping in the DeepSpeed config."
                if known(setup.engine) == "deepspeed"
                else "use accelerator.clip_grad_norm_ instead.",
                [(action.at, "the call"), *label(setup.engine, "the engine")],
            )


@rule("error", "torch")
def fsdp_local_clipping(setup: Setup) -> Iterator[Violation]:
    """Under FSDP1, torch's `clip_grad_norm_` computes the norm of only this rank's shard.

    Each rank then scales its gradients by a different factor. The same call is correct under FSDP2.
    """
    for action in setup.did("clip", "torch"):
        if holds(
            on(setup, "fsdp"),
            matches(setup.is_distributed),
            matches(setup.fsdp_sharding, "NO_SHARD".__ne__),
        ):
            methods = {
                "accelerate": "accelerator.clip_grad_norm_",
                "fabric": "fabric.clip_gradients",
            }
            yield Violation(
                "Under FSDP, torch's clip_grad_norm_ computes the norm of one rank's shard, not "
                "of the full gradient. Each rank silently clips too little, and by a different "
                "factor.",
                f"use {methods.get(setup.framework or '', 'model.clip_grad_norm_')}.",
                [(action.at, "the call"), *label(setup.engine, "the engine is FSDP")],
            )


@rule("error", "lightning")
def fused_optimizer_clipping(setup: Setup) -> Iterator[Violation]:
    """In mixed precision, Lightning cannot clip gradients for a fused optimizer.

    A fused optimizer unscales the gradients inside its own step, so Lightning raises instead of
    clipping them.
    """
    is_fused = matches(setup.code_optimizer, lambda optimizer: optimizer.options.get("fused"))
    is_mixed = matches(setup.precision, lambda name: name.endswith("-mixed"))
    if (
        setup.framework == "lightning"
        and is_fused is True
        and holds(matches(setup.clip_value), is_mixed, on(setup, "ddp", "other"))
    ):
        yield Violation(
            "The optimizer has fused=True and unscales the gradients itself, so Lightning cannot "
            "clip them in mixed precision. It raises a RuntimeError at the first step.",
            "remove fused=True.",
            [
                *label(setup.code_optimizer, "the optimizer"),
                *label(setup.clip_value, "the clipping threshold"),
            ],
        )


@rule("note", "deepspeed", since="deepspeed 0.19.3")
def clipping_on_by_default(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed clips gradients to a norm of 1.0 if its config has no `gradient_clipping`.

    Earlier versions did not clip by default, so the same config can train differently after an
    upgrade.
    """
    if (
        setup.framework in ("deepspeed", "espnet")
        and setup.trains
        and setup.deepspeed.at
        and absent(setup.deepspeed["gradient_clipping"]) is True
    ):
        yield Violation(
            "The DeepSpeed config has no gradient_clipping, so this version of DeepSpeed clips "
            "the gradients to a norm of 1.0.",
            "set gradient_clipping explicitly: 1.0 to keep clipping, or 0 to turn it off.",
            [(setup.deepspeed.at, "the DeepSpeed config")],
        )
