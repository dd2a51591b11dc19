"""Rules for the hooks in which a LightningModule shards itself."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.base import Violation, absent, holds, label, on, rule, version_at_least

_HOOK = "configure_sharded_model"


@rule("error", "lightning")
def old_hook_turns_fsdp_off(setup: Setup) -> Iterator[Violation]:
    """A module overrides `configure_sharded_model` without wrapping, so FSDP is never applied.

    Lightning takes that deprecated hook to mean that the module wraps its own layers, and only logs
    that it leaves the model alone. Nothing is sharded, and no gradients are averaged.
    """
    if (
        setup.framework == "lightning"
        and _HOOK in setup.hooks
        and holds(on(setup, "fsdp"), absent(setup.uses("wrap", "FullyShardedDataParallel")))
    ):
        has_successor = version_at_least(setup, "lightning 2.1")
        yield Violation(
            f"The module overrides {_HOOK}, so Lightning does not wrap it in FSDP, and the hook "
            "wraps nothing either. Each rank silently trains a whole model of its own.",
            "rename the hook to configure_model."
            if has_successor
            else "call torch.distributed.fsdp.wrap.wrap on each layer in the hook.",
            [(setup.hooks[_HOOK], "the hook"), *label(setup.engine, "the strategy is FSDP")],
        )
