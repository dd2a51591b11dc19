"""Rules for half precision and loss scaling."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known, Unknown
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import set_value
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    is_lightning_deepspeed,
    known,
    label,
    matches,
    on,
    present,
    rule,
    version_at_least,
)

# The largest fp16 value is 65504, so a scale above 2**16 overflows on ordinary gradients.
_USUAL_POWER = 16
_HARMLESS_POWER = 20
# From this version, fp16 without ZeRO divides the gradients by a scale that it never applied.
_UNSCALED_SINCE = "deepspeed 0.18.3"


@rule("error", "deepspeed", fixes="unsafe")
def fp16_with_bf16(setup: Setup) -> Iterator[Violation]:
    """fp16 and bf16 are both enabled.

    Lightning's `precision` and Accelerate's `mixed_precision` add their own block to the config, so
    the two can come from different files. Having both blocks, with one disabled, is fine.
    """
    # If both flags come from the same unknown precision, at most one of them is enabled.
    if isinstance(setup.fp16, Unknown) and setup.fp16 == setup.bf16 == setup.precision:
        return
    left_to_trainer = setup.framework == "transformers" and True not in (
        matches(setup.fp16),
        matches(setup.bf16),
    )
    if not left_to_trainer and holds(matches(setup.fp16), matches(setup.bf16)):
        yield Violation(
            "fp16 and bf16 are both enabled. The job fails at start-up.",
            "enable only one. Under Lightning, set the precision only on the Trainer.",
            [*label(setup.fp16, "fp16 is enabled"), *label(setup.bf16, "bf16 is enabled")],
            autofix=conflicts.disable_other_precision(setup),
        )


@rule("warning", "deepspeed", fixes="unsafe")
def loss_scale_skips_steps(setup: Setup) -> Iterator[Violation]:
    """The fp16 loss scale is so high that optimizer steps are skipped.

    DeepSpeed skips a step whose scaled gradients overflow, by default silently. A dynamic scale
    halves after each overflow, so the loss stays flat for about `initial_scale_power` minus 16
    steps. A fixed `loss_scale` never decreases. Scales up to 2**20 are not reported. At stage 0,
    DeepSpeed 0.20.3 skips no steps but divides the gradients by the scale, which is just as
    harmful.
    """
    fp16 = (
        Unknown('the value of fp16.enabled, which is "auto" in the DeepSpeed config')
        if isinstance(setup.fp16, Auto)
        else setup.fp16
    )
    enabled = label(setup.fp16, "fp16 is enabled")
    scale, power = setup.static_loss_scale, setup.initial_scale_power
    if holds(matches(fp16), matches(scale, lambda value: value > 2**_HARMLESS_POWER)):
        labels, size = label(scale, "the scale"), f"is fixed at {known(scale):g}"
        effect = "DeepSpeed skips each step that overflows, which is likely to be all of them"
        fix = "set loss_scale to 0, which makes it dynamic, or use bf16."
        lowered = set_value(scale, "loss_scale", 0)
    elif holds(
        matches(fp16), equals(scale, 0.0), matches(power, lambda value: value > _HARMLESS_POWER)
    ):
        labels, size = label(power, "the scale"), f"starts at 2**{known(power)}"
        effect = (
            "DeepSpeed skips each step that overflows and halves the scale, so the loss stays "
            f"flat for roughly the first {known(power) - _USUAL_POWER} steps"
        )
        fix = f"set initial_scale_power to {_USUAL_POWER}, or use bf16."
        lowered = set_value(power, "initial_scale_power", _USUAL_POWER)
    else:
        return
    if equals(setup.zero_stage, 0) is True and version_at_least(setup, _UNSCALED_SINCE):
        effect = (
            "Without ZeRO, this DeepSpeed version divides the gradients by the scale but never "
            "multiplies the loss by it, so the loss is likely to stay flat"
        )
        fix = f"use bf16, or ZeRO stage 1 with an initial_scale_power of {_USUAL_POWER}."
        lowered = None
    yield Violation(f"The loss scale {size}. {effect}.", fix, [*labels, *enabled], autofix=lowered)


@rule("note", "lightning")
def deepspeed_16_mixed_casts_model(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, `16-mixed` casts the whole model to fp16.

    Other strategies keep the weights in fp32 and autocast only the operations that are safe in
    fp16. The cast is not a problem by itself, and many models train well with it, but check it
    first if the loss is flat.
    """
    answers = (
        is_lightning_deepspeed(setup),
        equals(setup.precision, "16-mixed"),
        matches(setup.fp16),
    )
    # This is only a note, so it avoids `holds`, which would list the rule as undecided.
    if all(answer is True for answer in answers):
        yield Violation(
            'Under DeepSpeed, "16-mixed" casts all weights and inputs to fp16, with no autocast. '
            "That is not a problem by itself, but numerically sensitive operations can overflow, "
            "and a step that overflows is skipped.",
            "if the loss stays flat, check whether the DeepSpeed config has its own optimizer or "
            'scheduler, and set "log_level": "info" there to see the overflows. "bf16-mixed" '
            "avoids them.",
            [
                *label(setup.precision, "the precision"),
                *label(setup.engine, "the strategy is DeepSpeed"),
            ],
        )


@rule("warning", "deepspeed", since=_UNSCALED_SINCE)
def fp16_without_zero(setup: Setup) -> Iterator[Violation]:
    """In fp16 at stage 0, DeepSpeed divides the gradients by a loss scale that it never applied.

    The gradients end up 65536 times too small, which stalls SGD and slows Adam. A higher scale is
    reported as `loss-scale-skips-steps`.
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
            "Without ZeRO, this DeepSpeed version divides fp16 gradients by the loss scale but "
            "never multiplies the loss by it. The loss falls slowly or stays flat, with no error.",
            "use ZeRO stage 1 or above, or bf16.",
            [*label(setup.fp16, "fp16 is enabled"), *label(setup.zero_stage, "stage 0")],
        )


@rule("warning", "lightning")
def precision_disagrees_with_config(setup: Setup) -> Iterator[Violation]:
    """The Trainer's precision, used for inputs, differs from the DeepSpeed config's for weights.

    If only one of the two is half precision, the first forward pass fails on floating-point inputs.
    With token ids as inputs the job runs, in the config's precision.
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
            f"The Trainer gives the model {inputs} inputs, but the DeepSpeed config keeps the "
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
    """The weights are in fp16, but the loss scaler of mixed precision needs them in fp32.

    It is not reported for adapters, which are kept in fp32, or under DeepSpeed or FSDP.
    """
    weights = setup.trait("fp16-weights")
    if (present(weights) is True and setup.trains) and holds(
        matches(setup.precision, ("fp16", "16-mixed").__contains__),
        on(setup, "ddp", "other"),
        absent(setup.model.adapter),
        # The parameters that train may have been cast back to fp32.
        absent(
            setup.uses(
                "requires_grad=*",
                "requires_grad_",
                "data=",
                "cast_training_params",
            )
        ),
    ):
        yield Violation(
            "The model is in fp16 and is trained with a loss scaler. The first step raises "
            '"Attempting to unscale FP16 gradients".',
            "load the model in fp32, or train in bf16.",
            [*label(weights, "the weights"), *label(setup.precision, "the precision")],
        )


# Casts, and what shows that some of the inputs are integers.
_CASTS = (
    *("half", "*float16", "dtype", "dtype=", "type_as", "autocast"),
    *("long", "argmax", "Embedding*"),
)


@rule("error", "deepspeed")
def inputs_not_cast(setup: Setup) -> Iterator[Violation]:
    """DeepSpeed casts the model to half precision, but the code passes it fp32 inputs."""
    calls = [action for action in setup.did("forward") if action.details["takes_fp32"]]
    if (
        calls
        and setup.framework == "deepspeed"
        and matches(setup.deepspeed["fp16.auto_cast"]) is False
    ):
        for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
            if holds(matches(switch), absent(setup.uses(*_CASTS))):
                yield Violation(
                    f"The model's weights are in {name}, but it is called with fp32 inputs. The "
                    "first forward pass raises a RuntimeError.",
                    "cast the inputs to the model's dtype.",
                    [(calls[0].at, "the call"), *label(switch, "the precision")],
                )
