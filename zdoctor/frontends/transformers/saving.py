"""Reads when and where the Transformers Trainer saves checkpoints."""

from zdoctor.model.settings import Settings
from zdoctor.model.spec import SaveSpec
from zdoctor.model.values import ABSENT, Known, convert


def saving(arguments: Settings) -> SaveSpec:
    """Return when and where a Trainer with these training arguments saves."""
    # YAML reads a bare `no` as false.
    strategy = convert(
        arguments.text("save_strategy"), lambda name: "no" if name == "False" else name.lower()
    )
    intervals = {"steps": arguments.number("save_steps"), "epoch": Known(1.0)}
    return SaveSpec(
        strategy,
        intervals.get(strategy.value, ABSENT) if isinstance(strategy, Known) else strategy,
        arguments.integer("save_total_limit"),
        arguments.flag("save_only_model"),
        arguments.text("output_dir"),
    )
