"""Merge a user's DeepSpeed config with the trainer config.

Some settings have a key in both configs. If only one config sets such a key, its value is used, and
`"auto"` counts as not set. If both set it to different values, that is an error.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.config import offloads, read_config
from zdoctor.frontends.trainer_config.keys import data_of, record_invalid
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.train_config import INITIAL_SCALE_POWER, TrainConfig
from zdoctor.model.values import ABSENT, Known
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, text_of

# The trainer setting that means the same as each DeepSpeed key.
_EQUIVALENT_KEYS = {
    "train_batch_size": "data.global_batch",
    "train_micro_batch_size_per_gpu": "data.micro_batch",
    "gradient_clipping": "optimizer.clip_norm",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.weight_decay": "optimizer.weight_decay",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.momentum": "optimizer.momentum",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "optimizer.warmup_steps",
    "scheduler.params.total_num_steps": "steps",
}
_ACCUMULATION = "gradient_accumulation_steps"
_LONG_RUN = 10**6
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "sgd": "sgd"}
# The options that torch's optimizer receives, and `torch_adam`, which only picks an implementation.
_OPTIONS = ("lr", "weight_decay", "eps", "momentum", "torch_adam")
# The options that the trainer's optimizer supports with only one value.
_FIXED = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False, "nesterov": False}


class _ImpliedSetting(NamedTuple):
    """The `value` that the DeepSpeed config's `key` implies for the trainer's `setting`."""

    key: str
    entry: Entry
    setting: str
    value: object


def merge_settings(root: Map, config: Map, ranks: int | None, setup: Setup) -> None:
    """Copy into the trainer config `root` the settings that only the DeepSpeed `config` has.

    Settings on which the two configs disagree are recorded in `setup` as invalid values.
    """
    config = _without_auto(config)
    for key, deepspeed_entry, setting, value in _implied_settings(config, setup):
        trainer_entry = read.non_null(read.lookup(root, setting))
        if trainer_entry is None:
            put(root, setting, Entry(deepspeed_entry.at, Scalar(value, deepspeed_entry.at)))
        elif read.data(trainer_entry.node) != value:
            record_invalid(key, deepspeed_entry, _consistent_with(setting, trainer_entry), setup)
    for name in ("fp16", "bf16", "bfloat16"):
        entry, trainer_entry = (
            read.lookup(config, f"{name}.enabled"),
            read.lookup(root, "precision"),
        )
        is_off = entry and read.flag(read.data(entry.node)) is False
        if (
            entry
            and trainer_entry
            and is_off
            and text_of(trainer_entry.node) == name.replace("loat", "")
        ):
            record_invalid(
                f"{name}.enabled", entry, _consistent_with("precision", trainer_entry), setup
            )
    if read.lookup(root, "strategy") is None:
        put(root, "strategy", Entry(config.at, Scalar("zero0")))
    if entry := read.lookup(config, "scheduler.type"):
        for setting in ("optimizer.decay", "optimizer.final_fraction"):
            if trainer_entry := read.lookup(root, setting):
                record_invalid(
                    "scheduler.type", entry, _consistent_with(setting, trainer_entry), setup
                )
    _derive_batch(root, config, ranks)


def read_into_setup(
    config: Map, train_config: TrainConfig, workspace: Workspace, setup: Setup
) -> None:
    """Read the DeepSpeed config into `setup`, as the trainer will complete it, for the rules.

    Its batch sizes are validated against the ones that the trainer will use.
    """
    config = _without_auto(config)
    batch, setup.engine = setup.global_batch, Known("deepspeed")
    stage = int(train_config.strategy[-1])
    supplied: dict[str, object] = {
        "zero_optimization.stage": stage,
        "gradient_clipping": train_config.optimizer.clip_norm,
        "zero_force_ds_cpu_optimizer": False,
        "fp16.enabled": train_config.precision == "fp16",
        f"{'bfloat16' if config.get('bfloat16') else 'bf16'}.enabled": train_config.precision
        == "bf16",
    }
    if train_config.precision == "fp16":
        supplied["fp16.initial_scale_power"] = INITIAL_SCALE_POWER
        supplied["fp16.loss_scale"] = 0 if stage else 1
    for name, is_on in (
        ("optimizer", train_config.offload.optimizer),
        ("param", train_config.offload.parameters),
    ):
        if is_on:
            supplied[f"zero_optimization.offload_{name}.device"] = "cpu"
    # A length that depends on the data is not known yet, but will not be missing.
    long_run = train_config.with_steps(train_config.steps or _LONG_RUN)
    read_config(
        _with_defaults(config, supplied | _schedule(config, long_run)),
        setup,
        workspace,
        "deepspeed",
    )
    # The trainer config decides these, and `merge_settings` has already compared the two configs.
    setup.global_batch, setup.micro_batch, setup.accumulation = batch, ABSENT, ABSENT
    setup.config_optimizer = ABSENT
    if not workspace.gpus or train_config.data.global_batch % workspace.gpus:
        return
    keys = ("train_micro_batch_size_per_gpu", _ACCUMULATION)
    for key, used in zip(keys, train_config.split_batch(workspace.gpus), strict=True):
        if (entry := read.lookup(config, key)) and read.data(entry.node) != used:
            why = (
                f"{used}, since the trainer config's data.global_batch is "
                f"{train_config.data.global_batch} and its data.micro_batch is "
                f"{train_config.data.micro_batch}, on {workspace.gpus} ranks"
            )
            record_invalid(key, entry, why, setup)


def forwarded_settings(config: Map, train_config: TrainConfig) -> dict[str, Any]:
    """Return the part of the config that is passed to DeepSpeed unchanged.

    The optimizer section is left out, because the trainer builds a torch optimizer from its own
    settings.
    """
    # The lengths may depend on the data, so the trainer adds them when it starts DeepSpeed.
    schedule = _schedule(config, train_config)
    is_early = train_config.zdoctor > 1 or 0 < train_config.optimizer.warmup_steps < 1
    schedule = {k: v for k, v in schedule.items() if not (is_early and k.endswith("_num_steps"))}
    settings = data_of(_with_defaults(config, schedule))
    assert isinstance(settings, dict)
    owned = ("optimizer", _ACCUMULATION, *_EQUIVALENT_KEYS)
    return {key: value for key, value in settings.items() if key not in owned}


def put(root: Map, dotted: str, entry: Entry) -> None:
    """Set the entry at a dotted path, and create the sections that lead to it."""
    *sections, key = dotted.split(".")
    for name in sections:
        section = root.node(name)
        if not isinstance(section, Map):
            section = Map(entry.at)
            root.slots[name] = Entry(entry.at, section)
        root = section
    root.slots[key] = entry


def _without_auto(section: Map) -> Map:
    """Return a copy without the keys whose value is `"auto"`."""
    copy = Map(section.at, Slots())
    copy.duplicates = section.duplicates
    for key, entry in section.entries():
        if isinstance(entry.node, Map):
            copy.slots[key] = entry._replace(node=_without_auto(entry.node))
        elif text_of(entry.node) != "auto":
            copy.slots[key] = entry
    return copy


def _with_defaults(config: Map, values: dict[str, object]) -> Map:
    """Return a copy with `values` added for the keys that are missing or `"auto"`."""
    config = _without_auto(config)
    for key, value in values.items():
        section = read.lookup(config, key.partition(".")[0])
        # Keep a section of the wrong type, so that the rules can report it.
        if read.lookup(config, key) is None and (section is None or isinstance(section.node, Map)):
            put(config, key, Entry(None, Scalar(value)))
    return config


def _schedule(config: Map, train_config: TrainConfig) -> dict[str, object]:
    """Return the trainer's settings as the parameters of the config's warm-up scheduler."""
    kind = read.lookup(config, "scheduler.type")
    name = (text_of(kind.node) if kind else None) or ""
    values: dict[str, object] = {"warmup_num_steps": int(train_config.optimizer.warmup_steps)}
    if name != "WarmupLR":
        values["total_num_steps"] = train_config.steps
    if name != "WarmupCosineLR":
        values["warmup_max_lr"] = train_config.optimizer.lr
    return {f"scheduler.params.{k}": v for k, v in values.items() if name.startswith("Warmup")}


def _implied_settings(config: Map, setup: Setup) -> Iterator[_ImpliedSetting]:
    def stated(key: str) -> Entry | None:
        return read.non_null(read.lookup(config, key))

    for key, setting in _EQUIVALENT_KEYS.items():
        if entry := stated(key):
            yield _ImpliedSetting(key, entry, setting, read.data(entry.node))
    if entry := stated(key := "zero_optimization.stage"):
        yield _ImpliedSetting(key, entry, "strategy", f"zero{read.data(entry.node)}")
    for name, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        if (entry := stated(key := f"{name}.enabled")) and read.flag(read.data(entry.node)):
            yield _ImpliedSetting(key, entry, "precision", precision)
    for what, setting in (("optimizer", "offload.optimizer"), ("param", "offload.parameters")):
        answer = offloads(config, what)
        if isinstance(answer, Known) and answer.at:
            key = f"zero_optimization.offload_{what}.device"
            yield _ImpliedSetting(
                key, stated(key) or Entry(answer.at, Scalar(True)), setting, answer.value
            )
    if entry := stated("optimizer.type"):
        yield from _implied_optimizer_settings(config, entry, setup)


def _implied_optimizer_settings(
    config: Map, kind: Entry, setup: Setup
) -> Iterator[_ImpliedSetting]:
    name = _OPTIMIZERS.get(str(read.data(kind.node)).lower())
    if name is None:
        record_invalid(
            "optimizer.type", kind, "Adam, AdamW or SGD, which the trainer supports", setup
        )
        return
    yield _ImpliedSetting("optimizer.type", kind, "optimizer.name", name)
    section = read.lookup(config, "optimizer.params")
    for option, entry in (
        section.node.entries() if section and isinstance(section.node, Map) else ()
    ):
        key, raw = f"optimizer.params.{option}", read.data(entry.node)
        if option == "betas" and isinstance(raw, list) and len(raw) == 2:
            yield _ImpliedSetting(key, entry, "optimizer.beta1", raw[0])
            yield _ImpliedSetting(key, entry, "optimizer.beta2", raw[1])
        elif option == "betas":
            record_invalid(key, entry, "a list of two numbers", setup)
        elif option not in _OPTIONS and raw is not _FIXED.get(str(option)):
            record_invalid(
                key, entry, "left out, since the trainer's optimizer does not support it", setup
            )


def _derive_batch(root: Map, config: Map, ranks: int | None) -> None:
    """Derive a missing global or micro-batch size from the other sizes, as DeepSpeed does."""
    entry = read.lookup(config, _ACCUMULATION)
    steps = _count(entry.node) if entry else 1
    entry = entry or read.lookup(config, "train_micro_batch_size_per_gpu")
    total, micro = (read.lookup(root, f"data.{size}_batch") for size in ("global", "micro"))
    if not (entry and ranks and steps > 0) or (total and micro):
        return
    if total is None:
        setting = "data.global_batch"
        size = (
            (_count(micro.node if micro else None) or TrainConfig().data.micro_batch)
            * steps
            * ranks
        )
    else:
        setting, size = "data.micro_batch", max(_count(total.node) // (steps * ranks), 1)
    put(root, setting, Entry(entry.at, Scalar(size, entry.at)))


def _count(node: Node | None) -> int:
    return (read.integer(read.data(node)) if node else None) or 0


def _consistent_with(setting: str, trainer_entry: Entry) -> str:
    value = json.dumps(read.data(trainer_entry.node), default=str)
    return f"consistent with the trainer config's {setting}, which is {value}"
