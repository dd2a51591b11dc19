"""Half precision and loss scaling."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known, Unknown
from zdoctor.rules.autofix import owners
from zdoctor.rules.autofix.base import change
from zdoctor.rules.base import (
    Violation,
    config_label,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    present,
    released,
    rule,
)

# fp16 ends at 65504, so a scale above 2**16 overflows on gradients of ordinary size.
_USUAL_POWER = 16
_HARMLESS_POWER = 20
_UNSCALED_SINCE = "deepspeed 0.20.3"


@rule("error", "deepspeed", fixes="unsafe")
def fp16_with_bf16(setup: Setup) -> Iterator[Violation]:
    """fp16 and bf16 are both enabled.

    Lightning's `precision` and Accelerate's `mixed_precision` add their own block to the config, so
    the two can come from different files. Having both blocks, with one disabled, is fine.
    """
    # One precision that we cannot see is still only one.
    if isinstance(setup.fp16, Unknown) and setup.fp16 == setup.bf16 == setup.precision:
        return
    left_to_trainer = setup.framework == "transformers" and True not in (
        matches(setup.fp16),
        matches(setup.bf16),
    )
    if not left_to_trainer and holds(matches(setup.fp16), matches(setup.bf16)):
        yield Violation(
            "fp16 and bf16 are both enabled. The job refuses that at start-up.",
            "keep one; under Lightning, set precision on the Trainer alone.",
            [*label(setup.fp16, "fp16 is enabled"), *label(setup.bf16, "bf16 is enabled")],
            autofix=owners.disable_other_precision(setup),
        )


@rule("warning", "deepspeed", fixes="unsafe")
def loss_scale_skips_steps(setup: Setup) -> Iterator[Violation]:
    """The fp16 loss scale is so high that steps are skipped.

    A step whose scaled gradients overflow is skipped, by default in silence. A dynamic scale halves
    each time, so the loss is flat for about as many steps as `initial_scale_power` is above 16. A
    fixed `loss_scale` never comes down. Scales up to 2**20 are not reported. At stage 0,
    DeepSpeed 0.20.3 skips nothing but shrinks the gradients by the scale, which is as bad.
    """
    fp16 = (
        Unknown('whether fp16, which is "auto", is on')
        if isinstance(setup.fp16, Auto)
        else setup.fp16
    )
    enabled = label(setup.fp16, "fp16 is enabled")
    scale, power = setup.static_loss_scale, setup.initial_scale_power
    if holds(matches(fp16), matches(scale, lambda value: value > 2**_HARMLESS_POWER)):
        labels, size = label(scale, "the scale"), f"is fixed at {known(scale):g}"
        effect = "DeepSpeed skips each step that overflows, which is likely to be all of them"
        fix = "set loss_scale to 0, which makes it dynamic, or use bf16."
        lowered = change(scale, "loss_scale", 0)
    elif holds(
        matches(fp16), equals(scale, 0.0), matches(power, lambda value: value > _HARMLESS_POWER)
    ):
        labels, size = label(power, "the scale"), f"starts at 2**{known(power)}"
        effect = (
            "DeepSpeed skips each step that overflows and halves the scale, so the loss stays "
            f"flat for roughly the first {known(power) - _USUAL_POWER} steps"
        )
        fix = f"set initial_scale_power to {_USUAL_POWER}, or use bf16."
        lowered = change(power, "initial_scale_power", _USUAL_POWER)
    else:
        return
    if equals(setup.zero_stage, 0) is True and released(setup, _UNSCALED_SINCE):
        effect = (
            "Without ZeRO, this DeepSpeed release divides the gradients by the scale but never "
            "multiplies the loss by it, so the loss is likely to stay flat"
        )
        fix = f"use bf16, or ZeRO stage 1 with an initial_scale_power of {_USUAL_POWER}."
        lowered = None
    yield Violation(f"The loss scale {size}. {effect}.", fix, [*labels, *enabled], autofix=lowered)


@rule("note", "lightning")
def deepspeed_16_mixed_casts_model(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `16-mixed` casts the whole model to fp16.

    Other strategies keep fp32 weights and autocast only the operations that are safe. That is no
    fault by itself, and many models train well. It is where to look when the loss is flat.
    """
    answers = (
        is_lightning_deepspeed(setup),
        equals(setup.precision, "16-mixed"),
        matches(setup.fp16),
    )
    # Advice that cannot be given is not worth a line among the undecided.
    if all(answer is True for answer in answers):
        yield Violation(
            'Under DeepSpeed, "16-mixed" casts all weights and inputs to fp16, with no autocast. '
            "That is not a fault by itself, but fragile operations can overflow, and a step that "
            "overflows is skipped.",
            "if the loss stays flat, look in the DeepSpeed config for an optimizer or scheduler, "
            'and put "log_level": "info" there to see the overflows; "bf16-mixed" avoids them.',
            [
                *label(setup.precision, "the precision"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
        )


@rule("warning", "deepspeed", since=_UNSCALED_SINCE)
def fp16_without_zero(setup: Setup) -> Iterator[Violation]:
    """In fp16 at stage 0, DeepSpeed divides the gradients by a loss scale that it never applied.

    They come out 65536 times too small, which stalls SGD and slows Adam. A higher scale is reported
    as `loss-scale-skips-steps`.
    """
    scale, power = setup.static_loss_scale, setup.initial_scale_power
    is_high = True in (
        matches(scale, lambda s: s > 2**_HARMLESS_POWER),
        matches(power, lambda p: p > _HARMLESS_POWER),
    )
    answers = (
        matches(setup.fp16),
        equals(setup.zero_stage, 0),
        matches(scale, lambda value: value != 1),
    )
    if (
        setup.trains
        and matches(setup.bf16) is False
        and not is_high
        and present(setup.trait("pipeline")) is False
        and all(a is True for a in answers)
    ):
        yield Violation(
            "Without ZeRO, this DeepSpeed release divides fp16 gradients by the loss scale but "
            "never multiplies the loss by it. Training is slow or flat, and nothing fails.",
            "use ZeRO stage 1 or above, or bf16.",
            [*label(setup.fp16, "fp16 is enabled"), *label(setup.zero_stage, "stage 0")],
        )


@rule("warning", "lightning")
def precision_disagrees_with_config(setup: Setup) -> Iterator[Violation]:
    """The Trainer's precision casts the inputs, and the DeepSpeed config's casts the weights.

    When only one of them is half, the first forward pass fails on floating-point inputs. With
    token inputs it runs, in the config's precision.
    """
    if is_lightning_deepspeed(setup) is not True or isinstance(setup.precision, Unknown):
        return
    asked = setup.precision.value if isinstance(setup.precision, Known) else "32-true"
    inputs = {"16": "fp16", "bf16": "bf16"}.get(asked.partition("-")[0], "fp32")
    switches = {"fp16": matches(setup.fp16), "bf16": matches(setup.bf16)}
    enabled = [name for name, answer in switches.items() if answer is not False]
    weights = enabled[0] if enabled else "fp32"
    if len(enabled) < 2 and weights != inputs and not isinstance(switches.get(weights), Unknown):
        block = setup.deepspeed[f"{weights if enabled else inputs}.enabled"]
        yield Violation(
            f"The Trainer gives the model {inputs} inputs, and the DeepSpeed config keeps its "
            f"weights in {weights}. Floating-point inputs crash the first forward pass.",
            "set precision on the Trainer, and remove fp16 and bf16 from the DeepSpeed config.",
            [
                (getattr(block, "at", None), "the weights"),
                *label(setup.precision, "the inputs"),
                config_label(setup),
            ],
        )


@rule("error", "transformers")
def fp16_weights_under_autocast(setup: Setup) -> Iterator[Violation]:
    """The weights are in fp16, and the loss scaler of mixed precision needs them in fp32.

    It is not reported for adapters, which are kept in fp32, nor under DeepSpeed or FSDP.
    """
    weights = setup.trait("fp16-weights")
    if (
        present(weights) is True
        and setup.trains
        and not setup.mentions(r"(?i)lora|peft|\.float\(\)|float32|requires_grad")
    ) and holds(
        matches(setup.precision, ("fp16", "16-mixed").__contains__), on(setup, "ddp", "other")
    ):
        yield Violation(
            "The model is in fp16 and is trained with a loss scaler. The first step raises "
            '"Attempting to unscale FP16 gradients".',
            "load the model in fp32, or train in bf16.",
            [*label(weights, "the weights"), *label(setup.precision, "the precision")],
        )


@rule("error", "deepspeed")
def inputs_not_cast(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed casts the model to half precision, and leaves the inputs to the caller."""
    calls = [action for action in setup.did("forward") if action.details["takes_fp32"]]
    casts = r"half|bfloat16|float16|dtype|\.long\(|\.type(_as)?\(|\.to\(next|autocast|Embedding"
    if (
        calls
        and setup.framework == "deepspeed"
        and not setup.mentions(casts)
        and matches(setup.deepspeed["fp16.auto_cast"]) is False
    ):
        for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
            if holds(matches(switch)):
                yield Violation(
                    f"The model's weights are in {name}, and it is called with fp32 inputs. The "
                    "first forward pass raises a RuntimeError.",
                    "cast the inputs to the model's dtype.",
                    [(calls[0].at, "the call"), *label(switch, "the precision")],
                )
