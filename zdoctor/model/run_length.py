"""Computes a job's epochs, steps, warm-up, sequence length and save interval."""

import math
from collections.abc import Callable
from typing import TypeVar

from zdoctor.model.actions import Call
from zdoctor.model.setup import Setup
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Auto,
    Known,
    Unknown,
    Value,
    convert,
    first_set,
    known_or,
    or_default,
)

T = TypeVar("T")

DATA_NEEDED = Unknown("the size of the training set")
_SCHEDULERS = (
    "torch.optim.lr_scheduler.*",
    "transformers.*get_*schedule*",
    "diffusers.*get_*schedule*",
)
_METHODS = (".step", ".get_last_lr", ".get_lr", "state_dict")
WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")
# With one of these, Accelerate no longer steps a prepared scheduler once for each process.
CHANGES_SCHEDULER_PACE = ("step_scheduler_with_optimizer=False", "split_batches=")
_DEEPSPEED_WARMUP_STEPS = 1000
_LIGHTNING_EPOCHS, _ESPNET_EPOCHS = 1000, 40
# What the recipes of LLaMA-Factory and Axolotl call the sequence length.
_RECIPE_LENGTHS = ("cutoff_len", "sequence_len")


def values(setup: Setup, uses_config_schedule: bool) -> dict[str, Value[object]]:
    epochs, steps = _limits(setup)
    endless = setup.arguments.integer("max_epochs") if setup.framework == "lightning" else ABSENT
    return {
        "epochs": convert(endless, lambda _: "no limit") if known_or(endless, 0) < 0 else epochs,
        "steps": steps,
        "warmup": _config_warmup(setup, steps) if uses_config_schedule else _warmup(setup, steps),
        "sequence_length": _sequence_length(setup),
        "save_interval": _save_interval(setup, steps),
    }


def shown(value: Value[T], text: Callable[[T], str]) -> Value[str]:
    """Describe a known value, and the values that it overrode, with `text`."""
    if not isinstance(value, Known):
        return value
    lost = tuple(
        Known(text(each.value), each.at)  # type: ignore[arg-type]
        for each in value.lost
        if isinstance(each.value, int | float)
    )
    return Known(text(value.value), value.at, value.origin, lost)


def counted(unit: str) -> Callable[[float], str]:
    return lambda count: f"{count:.10g} {unit}{'s' * (count != 1)}" if count > 0 else "none"


def scheduler_call(setup: Setup) -> Call | None:
    """Return the call that builds the code's scheduler, if there is just one and it always runs."""
    if setup.framework in ("transformers", "espnet"):
        return None
    calls = [call for call in setup.calls(*_SCHEDULERS) if not call.name.endswith(_METHODS)]
    # A condition that the training loop is under as well holds for any job that trains.
    settled = {guard for action in setup.did("backward") for guard in action.guards}
    is_certain = len(calls) == 1 and all(g.is_decided or g in settled for g in calls[0].guards)
    if setup.framework == "lightning" and not isinstance(setup.code_schedule, Known):
        return None
    return calls[0] if is_certain else None


def scheduler_type(call: Call) -> Value[str]:
    """Return the kind of schedule that a call of `get_scheduler` names."""
    return first_set(call.arguments.text("name"), call.arguments.text("0"))


def scheduler_steps(call: Call, name: str) -> Value[int]:
    """Return `num_warmup_steps` or `num_training_steps` of a Transformers scheduler."""
    if call.name.startswith("torch."):
        return ABSENT
    position = 1 + call.name.endswith("get_scheduler") + (name == "num_training_steps")
    return first_set(call.arguments.integer(name), call.arguments.integer(str(position)))


def espnet_epochs(setup: Setup) -> Value[int]:
    return or_default(setup.arguments.integer("max_epoch"), _ESPNET_EPOCHS)


def _positive(value: Value[T]) -> Value[T]:
    """Treat the -1 or 0 that stands for "no limit" as absent."""
    return ABSENT if known_or(value, 1) <= 0 else value


def _limits(setup: Setup) -> tuple[Value[float], Value[int]]:
    """Return the epochs and steps at which training ends. One that is not set needs the data."""
    arguments = setup.arguments
    epochs: Value[float] = setup.loop.epochs
    steps = setup.loop.steps
    if setup.framework == "transformers":
        steps = _positive(arguments.integer("max_steps"))
        is_axolotl = "base_model" in arguments.values
        epochs = arguments.number("num_epochs" if is_axolotl else "num_train_epochs")
        epochs = convert(epochs, lambda count: int(count) if count.is_integer() else count)
        if is_axolotl and isinstance(steps, Unknown):
            steps = ABSENT
        elif isinstance(steps, Known) and not is_axolotl:
            epochs = Unknown(f"{DATA_NEEDED.needs}, since max_steps replaces num_train_epochs")
        elif isinstance(steps, Unknown):
            epochs = steps
    elif setup.framework == "lightning":
        epochs, steps = arguments.integer("max_epochs"), _positive(arguments.integer("max_steps"))
        if isinstance(epochs, Absent) and isinstance(steps, Unknown):
            epochs = steps
        elif all(isinstance(each, Absent) for each in (epochs, steps, arguments["max_time"])):
            epochs = Known(_LIGHTNING_EPOCHS)
        epochs = _positive(epochs)
    elif setup.framework == "espnet":
        epochs = espnet_epochs(setup)
    if isinstance(epochs, Absent) and isinstance(steps, Absent):
        return epochs, steps
    return first_set(epochs, DATA_NEEDED), first_set(steps, DATA_NEEDED)


def _in_steps(value: Value[float], steps: Value[int]) -> Value[str]:
    """Describe a number of steps that, below 1, is a fraction of the run."""

    def text(amount: float) -> str:
        if not 0 < amount < 1:
            return counted("step")(amount)
        if isinstance(steps, Known):
            return counted("step")(math.ceil(amount * steps.value))
        return f"{amount * 100:g}% of the steps"

    return shown(value, text)


def _config_warmup(setup: Setup, steps: Value[int]) -> Value[str]:
    schedule, key = setup.config_schedule, "scheduler.params.warmup_num_steps"
    if not isinstance(schedule, Known):
        return schedule
    if not schedule.value.name.startswith("Warmup"):
        return Unknown(f"to know whether {schedule.value.name} warms up")
    is_filled = any(fill.key == key and isinstance(fill.written, Auto) for fill in setup.fills)
    if is_filled and setup.framework == "transformers":
        return _in_steps(_trainer_warmup(setup), steps)
    return shown(or_default(setup.deepspeed.integer(key), _DEEPSPEED_WARMUP_STEPS), counted("step"))


def _trainer_warmup(setup: Setup) -> Value[float]:
    steps, ratio = (setup.arguments.number(f"warmup_{name}") for name in ("steps", "ratio"))
    if known_or(steps, 0) <= 0 and known_or(ratio, 0) > 0:
        is_axolotl = "base_model" in setup.arguments.values
        return ratio if is_axolotl or not isinstance(steps, Unknown) else steps
    return ratio if known_or(steps, 1) <= 0 and isinstance(ratio, Unknown) else steps


def _warmup(setup: Setup, steps: Value[int]) -> Value[str]:
    schedule = setup.code_schedule
    if setup.framework == "transformers":
        asked = _in_steps(_trainer_warmup(setup), steps)
        if isinstance(schedule, Known) and schedule.value in WITHOUT_WARMUP:
            return first_set(Known("none", schedule.at), asked)
        return asked
    if setup.framework == "espnet":
        if isinstance(schedule, Absent) or known_or(setup.engine, None) == "deepspeed":
            return Known("none")
        return shown(setup.arguments.number("scheduler_conf.warmup_steps"), counted("step"))
    if setup.framework == "lightning" and isinstance(schedule, Absent):
        return Known("none")
    if call := scheduler_call(setup):
        return _code_warmup(setup, call)
    return schedule if isinstance(schedule, Unknown) else ABSENT


def _code_warmup(setup: Setup, call: Call) -> Value[str]:
    """Return the warm-up of a Transformers scheduler, in the unit in which it is stepped."""
    count = scheduler_steps(call, "num_warmup_steps")
    if call.name.endswith("get_scheduler"):
        if not isinstance(kind := scheduler_type(call), Known):
            return kind
        if kind.value in WITHOUT_WARMUP:
            return Known("none", kind.at)
    if known_or(count, 1) <= 0:
        return shown(count, counted("step"))
    if setup.framework == "lightning":
        unit = setup.scheduler_interval
        return shown(count, counted(unit.value)) if isinstance(unit, Known) else unit
    pace = scheduler_pace(setup, call)
    if not isinstance(pace, Known):
        return pace if isinstance(count, Known) else shown(count, str)
    return shown(count, lambda total: counted("step")(math.ceil(total / pace.value)))


def scheduler_pace(setup: Setup, call: Call) -> Value[int]:
    """Return how far a hand-written loop advances its scheduler at each optimizer step."""
    updates = {(a.loops, a.guards) for a in setup.did("step") if a.loops}
    advances = {(each.loops, each.guards) for each in setup.calls(f"{call.name}.step")}
    is_prepared = setup.framework == "accelerate" and isinstance(setup.code_schedule, Known)
    accumulates = known_or(first_set(setup.accumulation, Known(1)), 0) != 1
    if not (advances and advances <= updates) or (accumulates and not is_prepared):
        return Unknown(f"to know how often the scheduler at {call.at} is stepped")
    if not is_prepared:
        return Known(1)
    changed = setup.uses(*CHANGES_SCHEDULER_PACE)
    if not isinstance(changed, Absent):
        return Unknown("to know how often Accelerate steps the scheduler")
    return setup.data_parallel_size


def _sequence_length(setup: Setup) -> Value[int]:
    if setup.framework == "espnet":
        return Unknown("the lengths of the utterances")
    named = [] if setup.has_script else map(setup.arguments.integer, _RECIPE_LENGTHS)
    return first_set(setup.model.sequence_length, *named)


def _save_interval(setup: Setup, steps: Value[int]) -> Value[str]:
    if setup.framework == "espnet":
        return Known("1 epoch")
    strategy, interval = setup.saving.strategy, setup.saving.interval
    if not isinstance(strategy, Known):
        return strategy
    if strategy.value == "steps":
        return _in_steps(interval, steps)
    if strategy.value == "epoch" and isinstance(interval, Known):
        return Known(counted("epoch")(interval.value), interval.at or strategy.at)
    names = {"no": "never", "best": "each new best", "time": "by time"}
    return Known(names[strategy.value], strategy.at) if strategy.value in names else ABSENT
