"""Gradient clipping that the strategy refuses."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.base import Fault, equals, holds, is_lightning_deepspeed, known, rule, spot, test


@rule("error", "lightning")
def fsdp_norm_clipping(setup: Setup) -> Iterator[Fault]:
    """Lightning refuses to clip gradients by norm under FSDP.

    Each rank holds only a shard of the gradients, and Lightning's FSDP plugin cannot work out
    their global norm. It raises at the first optimizer step, under every precision. Norm is the
    default algorithm, so `gradient_clip_val` alone is enough. A module whose
    `configure_gradient_clipping` clips in its own way is not reported.
    """
    if holds(
        equals(setup.engine, "fsdp"),
        test(setup.clip_value, lambda value: value > 0),
        equals(setup.clip_algorithm, "norm"),
    ):
        yield Fault(
            f"Gradients are clipped to a norm of {known(setup.clip_value):g} under FSDP. Lightning "
            "raises a MisconfigurationException at the first optimizer step, under any precision.",
            'set gradient_clip_algorithm to "value"; or, to keep the norm, override '
            "configure_gradient_clipping and call self.trainer.model.clip_grad_norm_ there.",
            [
                *spot(setup.clip_value, "the clipping"),
                *spot(setup.clip_algorithm, "by norm"),
                *spot(setup.engine, "the strategy is FSDP"),
            ],
        )


@rule("error", "lightning")
def deepspeed_value_clipping(setup: Setup) -> Iterator[Fault]:
    """Lightning refuses to clip gradients by value under DeepSpeed.

    DeepSpeed does the clipping itself, and only by norm. Lightning raises as `fit` sets up, even
    when no `gradient_clip_val` is given.
    """
    if holds(is_lightning_deepspeed(setup), equals(setup.clip_algorithm, "value")):
        yield Fault(
            "Gradients are clipped by value under DeepSpeed, which clips only by norm. Lightning "
            "raises a MisconfigurationException as fit starts.",
            'set gradient_clip_algorithm to "norm", or remove it.',
            [
                *spot(setup.clip_algorithm, "by value"),
                *spot(setup.engine, "the strategy is DeepSpeed"),
            ],
        )
