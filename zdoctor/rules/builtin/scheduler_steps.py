"""Rules for how often a framework steps the scheduler that the code builds."""

from collections.abc import Iterator

from zdoctor.model import effective
from zdoctor.model.setup import Setup
from zdoctor.rules.base import Violation, equals, holds, label, rule


@rule("error", "lightning")
def scheduler_interval_misplaced(setup: Setup) -> Iterator[Violation]:
    """`configure_optimizers` returns `"interval": "step"` beside `lr_scheduler`, not inside it.

    Lightning warns about an unsupported key, ignores it, and steps the scheduler once per epoch. A
    warm-up that was counted in steps then takes that many epochs.
    """
    asked = setup.misplaced_scheduler_options.text("interval")
    is_stepped_by_hand = "lr_scheduler_step" in setup.hooks or "manual-optimization" in setup.traits
    if (
        equals(asked, "step") is True
        and not (is_stepped_by_hand or effective.uses_config_optimizer(setup))
        and holds(equals(setup.scheduler_interval, "epoch"))
    ):
        yield Violation(
            'The key "interval" is beside "lr_scheduler", where Lightning ignores it. The '
            "scheduler is stepped once per epoch instead of once per step.",
            'return "lr_scheduler": {"scheduler": scheduler, "interval": "step"}.',
            [*label(asked, "the ignored key"), *label(setup.code_schedule, "the scheduler")],
        )
