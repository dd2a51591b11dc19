"""Rules for a framework that silently makes the gradients or the updates smaller than intended."""

from collections.abc import Iterator

from zdoctor.model import effective
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or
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
    rule,
)

# Half of the gap between bf16 numbers from 2**-7 to 2**-6. Below this learning rate, Adam cannot
# move most weights of a layer that has the usual standard deviation of 0.02.
_SMALLEST_BF16_RATE = 2**-15
# These set their own learning rate, which may be far above the optimizer's.
_OWN_RATES = ("OneCycleLR", "CyclicLR")


def _is_sgd(setup: Setup) -> bool:
    """Return whether the optimizer is known to be SGD, whose updates scale with the gradients."""
    return matches(effective.optimizer(setup), lambda used: "sgd" in used.name.lower()) is True


@rule("warning", "lightning")
def deepspeed_divides_loss_again(setup: Setup) -> Iterator[Violation]:
    """Lightning and DeepSpeed both divide the loss by `accumulate_grad_batches`.

    The gradients are smaller than under DDP by that factor. It is a warning under SGD, whose
    updates shrink with them, and a note if the job clips gradients, since the threshold is looser
    by that factor. Adam without clipping is barely affected, and is not reported.
    """
    steps, is_sgd = setup.asked_accumulation, _is_sgd(setup)
    clips = matches(effective.clipping_threshold(setup), lambda norm: norm > 0) is True
    if (
        (is_sgd or clips)
        and is_lightning_deepspeed(setup) is True
        and matches(steps, lambda count: count > 1) is True
        and absent(setup.trait("manual-optimization")) is True
        and not {"backward", "on_before_backward"} & setup.hooks.keys()
    ):
        count = known(steps)
        effect = "SGD's updates shrink by that factor" if is_sgd else "they are clipped far less"
        what = "multiply the learning rate" if is_sgd else "divide the clipping threshold"
        yield Violation(
            f"accumulate_grad_batches is {count}, and Lightning and DeepSpeed each divide the loss "
            f"by it. The gradients are {count} times smaller than under DDP, so {effect}.",
            f"{what} by {count}, if it was chosen under another strategy.",
            [*label(steps, "the accumulation"), *label(setup.engine, "the strategy is DeepSpeed")],
            None if is_sgd else "note",
        )


@rule("warning", "espnet")
def espnet_gradients_shrink(setup: Setup) -> Iterator[Violation]:
    """ESPnet's DeepSpeed trainer divides the gradients by each rank's batch size once more.

    The default trainer multiplies the model's loss by its `weight`, which for most tasks is the
    batch size, and then divides by the total weight. The DeepSpeed trainer only divides. It is a
    warning under SGD, whose updates shrink with the gradients, and a note if `gradient_clipping`
    repeats the default trainer's `grad_clip`.
    """
    if setup.framework != "espnet" or False in (
        on(setup, "deepspeed"),
        matches(setup.is_distributed),
    ):
        return
    clipping, is_sgd = setup.deepspeed.number("gradient_clipping"), _is_sgd(setup)
    is_copied = (
        matches(setup.arguments.number("grad_clip"), known_or(clipping, -1.0).__eq__) is True
    )
    if (is_sgd or (is_copied and known(clipping) > 0)) and holds(
        on(setup, "deepspeed"), matches(setup.is_distributed)
    ):
        effect = "SGD's updates shrink by that factor" if is_sgd else "they are clipped far less"
        what = "multiply the learning rate" if is_sgd else "divide gradient_clipping"
        yield Violation(
            "ESPnet's DeepSpeed trainer makes the gradients smaller than its default trainer does, "
            f"by the batch size of one rank, so {effect}.",
            f"{what} by that batch size, if it was chosen under the default trainer.",
            [
                *label(setup.config_optimizer if is_sgd else clipping, "the setting"),
                *label(setup.engine, "DeepSpeed is on"),
            ],
            None if is_sgd else "note",
        )


@rule("warning", "lightning")
def learning_rate_too_small_for_bf16(setup: Setup) -> Iterator[Violation]:
    """Under `bf16-true`, Adam's updates at a small learning rate are rounded away.

    That precision keeps no fp32 copy of the weights, except under DeepSpeed. Adam moves a weight by
    about the learning rate, and bf16 cannot hold a change below about 1/256 of a value. It is
    reported for torch's Adam and AdamW at a learning rate of 3e-5 or less. An adapter's weights
    start near zero, so a model that is partly frozen is not reported.
    """
    used = effective.optimizer(setup)
    if not (isinstance(used, Known) and used.value.is_torchs and "Adam" in used.value.name):
        return
    lr = used.value.lr
    if equals(setup.precision, "bf16-true") is True and holds(
        matches(lr, lambda rate: 0 < rate < _SMALLEST_BF16_RATE),
        matches(setup.engine, lambda engine: engine != "deepspeed"),
        absent(setup.trait("partly-frozen")),
        absent(setup.model.adapter),
        known_or(setup.code_schedule, "") not in _OWN_RATES,
    ):
        yield Violation(
            f"The precision is bf16-true, so {used.value.name} updates bf16 weights directly. At a "
            f"learning rate of {known(lr):g}, a step is rounded away for every weight larger than "
            f"about {known(lr) * 512:.1g}, so much of the model never changes.",
            'use "bf16-mixed", which keeps the weights in fp32.',
            [*label(setup.precision, "the precision"), *label(lr, "the learning rate")],
        )
