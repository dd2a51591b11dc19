"""The effective settings of a config for zdoctor's own trainer, whose defaults are all known."""

from zdoctor.model.run_length import DATA_NEEDED, counted, shown
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Unknown, Value, convert, first_set, known_or

_SHARDING = {"ddp": "none (DDP)", "fsdp1": "FSDP1", "fsdp2": "FSDP2"}


def trainer_config_values(setup: Setup) -> dict[str, Value[object]]:
    config = setup.arguments
    micro_batch, accumulation = _split_batch(setup)
    epochs, every = config.integer("data.epochs"), config.integer("checkpoint.every")
    steps, minutes = config.integer("steps"), config.number("checkpoint.minutes")
    context: Value[object] = config["model.context"]
    if "data.factory" in config.values:
        context = Unknown("the samples that data.factory returns")
    saving = shown(every, lambda n: counted("step")(n) if n else "the last step")
    if known_or(minutes, 0) and not known_or(every, 0):
        saving = shown(minutes, lambda n: f"{n:g} minutes")
    return {
        "world_size": setup.data_parallel_size,
        "micro_batch": micro_batch,
        "accumulation": accumulation,
        "global_batch": config["data.global_batch"],
        "precision": config["precision"],
        "optimizer": first_set(config["optimizer.factory"], config["optimizer.name"]),
        "learning_rate": config.number("optimizer.lr"),
        "schedule": first_set(
            setup.deepspeed["scheduler.type"],
            config["optimizer.scheduler"],
            config["optimizer.decay"],
        ),
        "clipping": _clipping(setup),
        "sharding": _sharding(setup),
        "epochs": epochs if known_or(epochs, 0) else DATA_NEEDED,
        "steps": steps if known_or(steps, 0) else DATA_NEEDED,
        "warmup": shown(config.number("optimizer.warmup_steps"), _warmup),
        "sequence_length": context if known_or(context, 1) else DATA_NEEDED,
        "save_interval": saving,
    }


def _warmup(length: float) -> str:
    return f"{100 * length:g}% of the steps" if 0 < length < 1 else counted("step")(int(length))


def _split_batch(setup: Setup) -> tuple[Value[int], Value[int]]:
    ranks, largest = setup.data_parallel_size, setup.arguments.integer("data.micro_batch")
    if not (isinstance(ranks, Known) and isinstance(largest, Known)):
        return ranks, ranks
    total = known_or(setup.global_batch, 0)
    if total % ranks.value:
        needed = Unknown(f"a number of ranks that can share a batch of {total}")
        return needed, needed
    # Imported late, because a check of any other setup must not import dataclasses.
    from zdoctor.model.train_config import DataSettings, TrainConfig

    data = DataSettings(global_batch=total, micro_batch=largest.value)
    micro_batch, steps = TrainConfig(data=data).split_batch(ranks.value)
    at = getattr(setup.global_batch, "at", None)
    used = largest if micro_batch == largest.value else first_set(Known(micro_batch, at), largest)
    return used, Known(steps, at)


def _clipping(setup: Setup) -> Value[str]:
    norm, value = (setup.arguments.number(f"optimizer.clip_{name}") for name in ("norm", "value"))
    limits = {"norm": known_or(norm, 0), "value": known_or(value, 0)}
    text = ", ".join(f"{name} {limit:g}" for name, limit in limits.items() if limit) or "off"
    return convert(value if limits["value"] else norm, lambda _: text)


def _sharding(setup: Setup) -> Value[str]:
    offloads = ", optimizer offloaded" * known_or(setup.arguments["offload.optimizer"], False)
    return convert(
        setup.arguments.text("strategy"),
        lambda name: _SHARDING.get(name, f"ZeRO-{name[-1]}{offloads}"),
    )
