"""Fixes for a setting that is made in two files, or in the wrong one."""

from __future__ import annotations

from zdoctor.model.autofix import Autofix, Edit, assign, autofix, literal, put, put_beside, remove
from zdoctor.model.ranges import is_usable
from zdoctor.model.setup import AutoValue, Setup
from zdoctor.model.values import Absent, Auto, Known, Value, known_or
from zdoctor.rules.autofix.base import (
    config_root,
    location_of,
    remove_key,
    set_in_config,
    set_value,
)

# Maps a field of the Accelerate config to the Transformers Trainer's argument for it.
_TRAINER_ARGUMENTS = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}


def fix_batch_size(setup: Setup, total: int, product: int) -> Autofix | None:
    """Return a fix for a `train_batch_size` of `total` whose factors multiply to `product`.

    The fix keeps the global batch size by changing gradient accumulation where it can, and
    otherwise changes `train_batch_size`. Under Transformers it sets that key to "auto".
    """
    key = "train_batch_size"
    if setup.framework == "transformers":
        return set_value(setup.global_batch, key, "auto")
    steps, remainder = divmod(total, product // known_or(setup.accumulation, 1))
    is_lightning = setup.framework == "lightning"
    name = "accumulate_grad_batches" if is_lightning else "gradient_accumulation_steps"
    keep_total = set_value(setup.accumulation, name, steps)
    if is_lightning and not keep_total:
        keep_total = autofix(f"set {name} to {steps}", _set_trainer_argument(setup, name, steps))
    return (None if remainder else keep_total) or set_value(setup.global_batch, key, product)


def _set_trainer_argument(setup: Setup, name: str, value: object) -> Edit:
    """Return an edit that sets a Lightning Trainer argument, adding it beside `strategy`."""
    if name in setup.arguments.values and location_of(setup.arguments[name]):
        return assign(location_of(setup.arguments[name]), name, value)
    return put_beside(location_of(setup.arguments["strategy"]), "strategy", name, value)


def accumulation_to_trainer(setup: Setup, steps: object) -> Autofix | None:
    """Return a fix that takes accumulation out of the DeepSpeed config, for Lightning to set."""
    key, name = "gradient_accumulation_steps", "accumulate_grad_batches"
    written = setup.accumulation_in_config
    if steps in ("auto", known_or(setup.accumulation, None)):
        return remove_key(written, key, safe=True)
    if known_or(setup.accumulation, 1) > 1:
        return remove_key(written, key)
    if not (isinstance(steps, int) and isinstance(setup.accumulation, Known)):
        return None
    edits = remove(location_of(written), key), _set_trainer_argument(setup, name, steps)
    return autofix(f"move {key} to the Trainer's {name}", *edits)


def defer_to_trainer(setup: Setup, fill: AutoValue) -> Autofix | None:
    """Return a fix that sets a DeepSpeed key to "auto", so that the Trainer fills it in.

    An argument that the user has set wins. An argument at its default is given the config's value,
    which would otherwise be lost.
    """
    auto = assign(location_of(fill.written), fill.key, "auto")
    if location_of(fill.asked):
        is_harmless = is_usable(fill.argument, known_or(fill.asked, None))
        return autofix(f'set {fill.key} to "auto"', auto) if is_harmless else None
    value = known_or(fill.written, None)
    # Axolotl recipes, which have base_model, use other names for some arguments.
    is_named = fill.argument.isidentifier() and "base_model" not in setup.arguments.values
    if not (is_named and isinstance(value, int | float)):
        return None
    stated = put(setup.arguments.at, fill.argument, value)
    return autofix(
        f'set {fill.argument} to {literal(value)}, and {fill.key} to "auto"', auto, stated
    )


def fields_to_json(setup: Setup, fields: dict[str, Value[object]]) -> Autofix | None:
    """Return a fix that removes `fields` from the Accelerate config in favour of the JSON.

    A value that the DeepSpeed JSON does not set is copied into it.
    """
    edits, is_safe = [], True
    for name, value in fields.items():
        edits.append(remove(location_of(value), name))
        if isinstance(value, Auto):
            continue
        if name == "mixed_precision":
            asked = str(known_or(value, "")).lower()
            switches = {"fp16": setup.fp16, "bf16": setup.bf16}
            enabled = {key for key, each in switches.items() if known_or(each, False)}
            if asked not in (*switches, "no"):
                return None
            is_set_in_json = asked in enabled and location_of(switches[asked]) != location_of(value)
            if asked in switches and not is_set_in_json and enabled <= {asked}:
                key = f"{asked}.enabled"
                edits.append(put(config_root(setup, key), key, True))
            is_safe &= enabled == {asked} and is_set_in_json if asked in switches else not enabled
            continue
        fill = next((f for f in setup.fills if location_of(f.asked) == location_of(value)), None)
        if fill is None or not isinstance(fill.asked, Known):
            return None
        trainer_value = setup.arguments[_TRAINER_ARGUMENTS.get(name, "")]
        if setup.framework == "transformers" and location_of(trainer_value):
            is_safe &= known_or(trainer_value, None) == fill.asked.value
        elif isinstance(fill.written, Known):
            is_safe &= fill.written.value == fill.asked.value
        elif isinstance(fill.written, Auto) or fill.asked.value not in ("none", False):
            edits.append(put(config_root(setup, fill.key), fill.key, fill.asked.value))
            is_safe &= isinstance(fill.written, Auto)
    return autofix(f"leave {' and '.join(fields)} to the DeepSpeed JSON", *edits, safe=is_safe)


def disable_other_precision(setup: Setup) -> Autofix | None:
    """Return a fix that disables fp16 or bf16, whichever the framework was not asked for."""
    asked = str(known_or(setup.precision, "")).partition("-")[0]
    other = {"16": "bf16", "fp16": "bf16", "bf16": "fp16"}.get(asked)
    if other is None or known_or(setup.arguments[other], False):
        return None
    return set_in_config(setup, f"{other}.enabled", False)


def add_zero_section(setup: Setup) -> Autofix | None:
    """Return a fix that adds `zero_optimization` to the DeepSpeed config.

    The stage is "auto" if the launcher is given one. Otherwise it is 0, which is what DeepSpeed
    uses without the section.
    """
    if any(f.argument == "zero_stage" and location_of(f.asked) for f in setup.fills):
        return set_in_config(setup, "zero_optimization.stage", "auto")
    return set_in_config(setup, "zero_optimization.stage", 0, safe=True)


def add_total_steps(setup: Setup) -> Autofix | None:
    """Return a fix that sets the scheduler's `total_num_steps` to the length of the job."""
    key, steps = "scheduler.params.total_num_steps", setup.arguments.integer("max_steps")
    if setup.framework == "transformers":
        return set_in_config(setup, key, "auto", safe=True)
    has_max_steps = setup.framework == "lightning" and known_or(steps, 0) > 0
    return set_in_config(setup, key, known_or(steps, 0)) if has_max_steps else None


def set_num_nodes(setup: Setup, nodes: int) -> Autofix | None:
    """Return a fix that sets Lightning's `num_nodes` to what the launcher or SLURM starts."""
    stated = setup.arguments["num_nodes"]
    edit = assign(location_of(stated), "num_nodes", nodes)
    if isinstance(stated, Absent):
        edit = put_beside(location_of(setup.arguments["devices"]), "devices", "num_nodes", nodes)
    return autofix(f"set num_nodes to {nodes}", edit)
