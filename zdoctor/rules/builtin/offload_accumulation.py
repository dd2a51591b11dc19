"""A rule on gradient accumulation with ZeRO's optimizer offload."""

from collections.abc import Iterator

from zdoctor.model import effective
from zdoctor.model.setup import Setup
from zdoctor.rules.base import Violation, equals, holds, known, label, matches, rule


@rule("error", "deepspeed", since="deepspeed 0.15.2", until="deepspeed 0.19.0")
def offload_drops_micro_batches(setup: Setup) -> Iterator[Violation]:
    """ZeRO-2 with optimizer offload trains on only the first and last micro-batch of each step.

    DeepSpeed adds each later micro-batch's gradients to those in host memory, but does not store
    the sum. The loss still falls, so the job looks healthy. Stages 1 and 3 are not affected.
    """
    steps = effective.framework_accumulation(setup)
    if holds(
        equals(setup.engine, "deepspeed"),
        equals(setup.zero_stage, 2),
        matches(setup.offloads_optimizer),
        matches(steps, lambda count: count > 2),
    ):
        yield Violation(
            f"ZeRO-2 offloads the optimizer and accumulates {known(steps)} micro-batches, but this "
            "release of DeepSpeed keeps the gradients of only the first and the last. The job "
            f"silently ignores {known(steps) - 2} of every {known(steps)} micro-batches.",
            "upgrade to DeepSpeed 0.19.0 or later, use stage 1 or 3, or turn the offload off.",
            [
                *label(setup.offloads_optimizer, "offload is turned on"),
                *label(steps, f"{known(steps)} accumulation steps"),
                *label(setup.zero_stage, "stage 2"),
            ],
        )
