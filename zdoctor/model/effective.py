"""Computes the settings that take effect, by each framework's rules of precedence."""

import re
from collections.abc import Iterable
from typing import NamedTuple, cast

from zdoctor.model import defaults, run_length
from zdoctor.model.setup import Optimizer, Setup
from zdoctor.model.trainer_values import trainer_config_values
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Auto,
    Known,
    Location,
    Unknown,
    Value,
    convert,
    first_set,
    known_or,
    or_default,
)
from zdoctor.model.versions import at_least

_CLIPS_BY_DEFAULT_FROM = "0.19.3"
_HALF_TYPES = {"bfloat16": "bf16", "float16": "fp16"}
_ENGINE_NAMES = {"ddp": "none (DDP)", "other": "none", "model-parallel": "by configure_model"}


class Effective(NamedTuple):
    """One job's table under `--effective`."""

    framework: str | None
    at: Location | None
    values: dict[str, Value[object]]


def uses_config_optimizer(setup: Setup) -> bool:
    """Whether the DeepSpeed config's optimizer is the one that trains.

    `deepspeed.initialize` prefers an optimizer that is passed to it. The Trainers prefer the
    config's.
    """
    if isinstance(setup.config_optimizer, Absent):
        return False
    return setup.framework not in ("deepspeed", "fabric") or isinstance(
        setup.code_optimizer, Absent
    )


def optimizer(setup: Setup) -> Value[Optimizer]:
    if uses_config_optimizer(setup):
        return first_set(setup.config_optimizer, setup.code_optimizer)
    if setup.framework == "espnet" and _is_deepspeed(setup):
        return ABSENT
    return first_set(setup.code_optimizer, setup.config_optimizer, setup.replaced_optimizer)


def uses_config_schedule(setup: Setup) -> bool:
    if isinstance(setup.config_schedule, Absent):
        return False
    if setup.framework in ("transformers", "espnet") or (
        setup.framework == "lightning" and uses_config_optimizer(setup)
    ):
        return True
    count = setup.scheduler_count
    return isinstance(count, Absent) or (isinstance(count, Known) and count.value == 0)


def describe(setup: Setup) -> Effective:
    """Return the table for `--effective`, which has a default only where it is surely in force."""
    if setup.framework == "zdoctor":
        return _table(setup, trainer_config_values(setup))
    values = likely_values(setup) | run_length.values(setup, uses_config_schedule(setup))
    for name, value in values.items():
        if isinstance(value, Known) and value.at is None:
            values[name] = defaults.in_force(setup, name, value)
    factors = (values[name] for name in ("micro_batch", "accumulation", "world_size"))
    values["global_batch"] = _global_batch(setup, *cast("Iterable[Value[int]]", factors))
    return _table(setup, values)


def likely_values(setup: Setup) -> dict[str, Value[object]]:
    """Return the batch, precision, optimizer and engine, assuming defaults for what is not set."""
    chosen, accumulation = optimizer(setup), _accumulation(setup)
    micro_batch = _micro_batch(setup, accumulation)
    return {
        "world_size": setup.data_parallel_size,
        "micro_batch": micro_batch,
        "accumulation": accumulation,
        "global_batch": _global_batch(setup, micro_batch, accumulation, setup.data_parallel_size),
        "precision": _precision(setup),
        "optimizer": _named(chosen),
        "learning_rate": _learning_rate(setup, chosen),
        "schedule": _schedule(setup),
        "clipping": _clipping(setup),
        "sharding": _sharding(setup),
    }


def _table(setup: Setup, values: dict[str, Value[object]]) -> Effective:
    missing = "the code that sets it, which was not found"
    for name, value in values.items():
        if isinstance(value, Auto):
            where = f" at {value.at}" if value.at else ""
            values[name] = Unknown(f'the training script, which fills in the "auto"{where}')
        elif isinstance(value, Absent):
            values[name] = Unknown(missing) if setup.has_script else defaults.SCRIPT_NEEDED
        elif isinstance(value, Known):
            lost = tuple(each for each in value.lost if each.at and each.value != value.value)
            values[name] = Known(value.value, value.at, value.origin, lost)
    return Effective(setup.framework, setup.at, values)


def _is_deepspeed(setup: Setup) -> bool:
    return isinstance(setup.engine, Known) and setup.engine.value == "deepspeed"


def _quotient(total: Value[int], *factors: Value[int]) -> Value[int]:
    for factor in factors:
        if not (isinstance(total, Known) and isinstance(factor, Known) and factor.value > 0):
            return factor if isinstance(total, Known) and not isinstance(factor, Known) else total
        total = Known(total.value // factor.value, total.at)
    return total


def framework_accumulation(setup: Setup) -> Value[int]:
    """Return the steps that the framework accumulates, or absent if it leaves that to the loop."""
    if setup.framework in ("torch", "fabric") and not _is_deepspeed(setup):
        return ABSENT
    steps = setup.accumulation
    is_derived = isinstance(setup.global_batch, Known) and not isinstance(setup.micro_batch, Absent)
    if isinstance(steps, Absent) and is_derived:
        steps = _quotient(setup.global_batch, setup.micro_batch, setup.data_parallel_size)
    return first_set(or_default(steps, 1), setup.asked_accumulation)


def _accumulation(setup: Setup) -> Value[int]:
    by_framework, by_loop = framework_accumulation(setup), setup.loop.accumulation
    if isinstance(by_framework, Absent):
        return first_set(by_loop, Unknown("to know how the training loop accumulates gradients"))
    # A loop under Accelerate may accumulate by itself, and leave the framework's setting at 1.
    is_left_to_loop = known_or(by_framework, 0) == 1 and not _is_deepspeed(setup)
    is_used = isinstance(by_loop, Unknown) or known_or(by_loop, 1) > 1
    return by_loop if is_left_to_loop and is_used else by_framework


def _micro_batch(setup: Setup, accumulation: Value[int]) -> Value[int]:
    if setup.framework == "espnet":
        return _quotient(_espnet_batch(setup), setup.data_parallel_size)
    loaded = setup.loader.value.batch_size if isinstance(setup.loader, Known) else ABSENT
    derived = _quotient(setup.global_batch, accumulation, setup.data_parallel_size)
    # The loader decides the real batch size. The config's is only used for bookkeeping.
    return first_set(
        loaded, setup.micro_batch, derived if isinstance(setup.micro_batch, Absent) else ABSENT
    )


def _espnet_batch(setup: Setup) -> Value[int]:
    kind = or_default(setup.arguments.text("batch_type"), "folded")
    if isinstance(kind, Known) and kind.value in ("sorted", "unsorted"):
        return or_default(setup.arguments.integer("batch_size"), 20)
    return Unknown("the lengths of the utterances, from which ESPnet sizes each batch")


def _global_batch(setup: Setup, *factors: Value[int]) -> Value[int]:
    product = 1
    for factor in factors:
        if not isinstance(factor, Known):
            is_stated = isinstance(setup.global_batch, Known) and setup.framework != "espnet"
            return setup.global_batch if is_stated else factor
        product *= factor.value
    if isinstance(setup.global_batch, Known) and setup.global_batch.value == product:
        return setup.global_batch
    return first_set(Known(product), setup.global_batch)


def _precision(setup: Setup) -> Value[str]:
    if not _is_deepspeed(setup):
        is_seen = setup.framework not in (None, "torch")
        named = convert(setup.precision, lambda name: "fp32" if name == "no" else name)
        if isinstance(named, Absent) or known_or(named, "") == "fp32":
            return first_set(_precision_of_code(setup), named, Known("fp32") if is_seen else ABSENT)
        return named
    for name, switch in (("fp16", setup.fp16), ("bf16", setup.bf16)):
        if isinstance(switch, Known) and switch.value:
            asked = setup.precision
            is_same = isinstance(asked, Known) and re.sub("^16", "fp16", asked.value).startswith(
                name
            )
            return first_set(Known(name, switch.at), ABSENT if is_same else asked)
    undecided = next(
        (each for each in (setup.fp16, setup.bf16) if isinstance(each, Auto | Unknown)), None
    )
    return undecided or first_set(Known("fp32"), setup.precision)


def _precision_of_code(setup: Setup) -> Value[str]:
    """Return the precision that the code itself sets, if the framework is not asked for one."""
    calls = setup.calls("torch.*autocast")
    passes = [action for action in setup.did("forward") if action.loops]
    if calls and passes and "autocast" in passes[0].within:
        names = {known_or(call.arguments.text("dtype"), None) for call in calls}
        is_on = all(isinstance(call.arguments["enabled"], Absent) for call in calls)
        if is_on and len(names) == 1 and (name := _HALF_TYPES.get(names.pop())):
            return Known(f"{name} autocast", calls[0].at)
    dtype = setup.model.dtype
    if calls or isinstance(dtype, Absent) or known_or(dtype, "") == "float32":
        return Unknown(f"to know whether autocast is on at {calls[0].at}") if calls else ABSENT
    return convert(dtype, lambda name: f"{_HALF_TYPES.get(name, name)} weights")


def _named(value: Value[Optimizer]) -> Value[str]:
    if not isinstance(value, Known):
        return value
    lost = tuple(Known(getattr(each.value, "name", each.value), each.at) for each in value.lost)
    return Known(value.value.name, value.at, value.origin, lost)


def _learning_rate(setup: Setup, chosen: Value[Optimizer]) -> Value[float]:
    others = (setup.config_optimizer, setup.code_optimizer, setup.replaced_optimizer)
    learning_rates = [each.value.lr for each in (chosen, *others) if isinstance(each, Known)]
    if setup.framework == "transformers":
        learning_rates.append(setup.arguments.number("learning_rate"))
    if isinstance(chosen, Known) and "adam" in chosen.value.name.lower():
        learning_rates[0] = or_default(learning_rates[0], 1e-3)
    if uses_config_schedule(setup) and isinstance(setup.config_schedule, Known):
        learning_rates.insert(0, setup.config_schedule.value.peak)
    learning_rate = first_set(*learning_rates)
    if isinstance(learning_rate, Known):
        return Known(
            learning_rate.value,
            learning_rate.at,
            learning_rate.origin,
            tuple(dict.fromkeys(learning_rate.lost)),
        )
    return chosen if isinstance(chosen, Unknown) else learning_rate


def _schedule(setup: Setup) -> Value[str]:
    stated = convert(setup.config_schedule, lambda schedule: schedule.name)
    if uses_config_schedule(setup):
        return first_set(stated, setup.code_schedule)
    if _is_deepspeed(setup) and (
        setup.framework == "espnet"
        or (setup.framework == "lightning" and uses_config_optimizer(setup))
    ):
        return first_set(Known("none"), setup.code_schedule)
    is_seen = setup.framework in ("lightning", "espnet")
    built = setup.code_schedule
    if known_or(built, None) in ("partial", "<lambda>"):
        built = Unknown(
            f"to know which scheduler the function at {getattr(built, 'at', '')} builds"
        )
    if call := run_length.scheduler_call(setup):
        named = Known(call.name.rpartition(".")[2], call.at)
        built = run_length.scheduler_type(call) if named.value == "get_scheduler" else named
    return or_default(built, "none") if is_seen else first_set(built, stated)


def clipping_threshold(setup: Setup) -> Value[float]:
    """Return the threshold of gradient clipping, which is 0 if the job does not clip."""
    if not _is_deepspeed(setup):
        return or_default(setup.clip_value, 0.0) if setup.framework else setup.clip_value
    stated = setup.deepspeed.number("gradient_clipping")
    if setup.framework == "lightning":
        return or_default(first_set(stated, setup.clip_value), 0.0)
    version = setup.releases.get("deepspeed")
    default = float(version is None or at_least(version.version, _CLIPS_BY_DEFAULT_FROM))
    return first_set(or_default(stated, default), setup.clip_value)


def _clipping(setup: Setup) -> Value[str]:
    algorithm = "norm" if _is_deepspeed(setup) else known_or(setup.clip_algorithm, "norm")
    amount = clipping_threshold(setup)
    if not isinstance(amount, Known):
        return amount

    def named(value: object) -> str:
        return f"{algorithm} {value:g}" if isinstance(value, int | float) and value > 0 else "off"

    return Known(
        named(amount.value),
        amount.at,
        amount.origin,
        tuple(Known(named(e.value), e.at) for e in amount.lost),
    )


def _sharding(setup: Setup) -> Value[str]:
    engine = setup.engine
    if not isinstance(engine, Known):
        return engine
    if engine.value.startswith("fsdp"):
        name = "FSDP2" if engine.value == "fsdp2" else "FSDP1"
        mode = setup.fsdp_sharding
        return (
            Known(f"{name}, {mode.value}", mode.at or engine.at)
            if isinstance(mode, Known)
            else Known(name, engine.at)
        )
    if engine.value != "deepspeed":
        return Known(_ENGINE_NAMES[engine.value], engine.at)
    stage = setup.zero_stage
    if not isinstance(stage, Known):
        return stage
    offloads = (
        isinstance(setup.offloads_optimizer, Known)
        and setup.offloads_optimizer.value
        and stage.value
    )
    asked = [argument.value for argument in setup.ignored_arguments if argument.name == "stage"]
    asked += [fill.asked for fill in setup.fills if fill.argument == "zero_stage"]
    lost = (
        Known(f"ZeRO-{e.value}", e.at)
        for e in (*stage.lost, *asked)
        if isinstance(e, Known) and str(e.value) != str(stage.value)
    )
    return Known(
        f"ZeRO-{stage.value}{', optimizer offloaded' * bool(offloads)}",
        stage.at,
        stage.origin,
        tuple(lost),
    )
