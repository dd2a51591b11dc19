"""Read a DeepSpeed config into a Setup, whichever framework passes it to DeepSpeed."""

from __future__ import annotations

from zdoctor.frontends import read, signatures
from zdoctor.frontends.deepspeed.keys import check_keys, check_values
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Optimizer, Reader, Schedule, Setup
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Auto,
    Known,
    Location,
    Unknown,
    Value,
    convert,
    or_default,
)
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, is_none

_PEAK_KEYS = ("warmup_max_lr", "cycle_max_lr")
# Each of these makes the data-parallel size a fraction of the GPU count.
_SPLITS_MODEL = ("tensor_parallel.autotp_size", "sequence_parallel_size", "pipeline.stages")


def read_file(path: str, workspace: Workspace) -> Setup:
    """Read a config that is checked alone.

    The framework is not known, so only what fails under every framework is reported.
    """
    setup = LaunchContext().new_setup(None, Location(path), workspace)
    setup.engine = Known("deepspeed")
    config = workspace.parse(path, "deepspeed", "hjson")
    if isinstance(config, Map):
        read_config(config, setup, workspace, "unknown")
    return setup


def read_config(config: Node, setup: Setup, workspace: Workspace, reader: Reader) -> None:
    """Copy the config's settings into `setup`, and validate its keys and values.

    `reader` names the parser that loads the file, which decides what a duplicate key does.
    """

    def at(dotted: str) -> Entry | None:
        return read.lookup(config, dotted)

    setup.deepspeed = read.settings(config)
    setup.zero_stage = zero_stage(config)
    setup.offloads_optimizer = offloads(config, "optimizer")
    demand = read.value(at("zero_force_ds_cpu_optimizer"), bool)
    setup.demands_cpu_optimizer = or_default(demand, True)

    setup.global_batch = read.value(at("train_batch_size"), _count)
    setup.micro_batch = read.value(at("train_micro_batch_size_per_gpu"), _count)
    setup.accumulation = read.value(at("gradient_accumulation_steps"), _count)
    if any(f.key == "train_batch_size" and isinstance(f.written, Auto) for f in setup.fills):
        # An "auto" global batch is computed from the other two sizes, so they agree.
        setup.global_batch = ABSENT
    for key in _SPLITS_MODEL:
        size = read.value(at(key), read.integer)
        if isinstance(size, Known) and size.value > 1:
            setup.data_parallel_size = Unknown(
                f"the data-parallel size, which is not the GPU count when {key} is {size.value}"
            )

    setup.fp16 = read.value(at("fp16.enabled"), read.flag)
    setup.bf16 = read.value(at("bf16.enabled" if at("bf16") else "bfloat16.enabled"), read.flag)
    setup.static_loss_scale = or_default(read.value(at("fp16.loss_scale"), read.number), 0.0)
    setup.initial_scale_power = read.value(at("fp16.initial_scale_power"), read.integer)

    setup.config_optimizer = _optimizer(config)
    setup.config_schedule = _schedule(config, workspace)

    if isinstance(config, Map):
        setup.duplicate_keys += read.duplicates(config, reader)
        check_keys(config, setup, workspace)
        check_values(config, setup)
        # A script may have loaded the file itself, and passed DeepSpeed the dictionary.
        for _, entry in config.entries():
            if (
                entry.at
                and entry.at.path.endswith(".json")
                and config.at
                and config.at.path == entry.at.path
            ):
                workspace.kinds.setdefault(entry.at.path, "deepspeed")


def zero_stage(config: Node) -> Value[int]:
    section = read.lookup(config, "zero_optimization")
    if section and isinstance(section.node, Scalar) and isinstance(section.node.value, bool):
        return Known(int(section.node.value), section.at)
    return or_default(read.value(read.lookup(config, "zero_optimization.stage"), read.integer), 0)


def offloads(config: Node, what: str) -> Value[bool]:
    """Return whether `what`, which is "optimizer" or "param", is offloaded to CPU or NVMe."""
    device = read.value(read.lookup(config, f"zero_optimization.offload_{what}.device"), read.text)
    if isinstance(device, Absent):
        old_key = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
        old = read.value(read.lookup(config, f"zero_optimization.{old_key}"), read.flag)
        return or_default(old, False)
    return convert(device, lambda name: name in ("cpu", "nvme"))


def _count(raw: object) -> int | None:
    return None if isinstance(raw, str) else read.integer(raw)


def _optimizer(config: Node) -> Value[Optimizer]:
    name = read.value(read.lookup(config, "optimizer.type"), read.text)
    section = read.lookup(config, "optimizer")
    if not isinstance(name, Known) or section is None:
        return name if isinstance(name, Unknown) else ABSENT
    given = read.lookup(config, "optimizer.params")
    entries = given.node.entries() if given and isinstance(given.node, Map) else ()
    options = {str(key): read.data(entry.node) for key, entry in entries if key != "lr"}
    lr = read.value(read.lookup(config, "optimizer.params.lr"), read.number)
    return Known(Optimizer(name.value, lr, options), section.at)


def _schedule(config: Node, workspace: Workspace) -> Value[Schedule]:
    name = read.value(read.lookup(config, "scheduler.type"), read.text)
    if not isinstance(name, Known):
        return name if isinstance(name, Unknown) else ABSENT
    parameters = signatures.defaults(f"deepspeed.{name.value}", workspace, config.at) or {}
    key = next((key for key in _PEAK_KEYS if key in parameters), "")
    entry = read.lookup(config, f"scheduler.params.{key}") if key else None
    peak = read.value(entry, read.number)
    if isinstance(parameters.get(key), float) and (entry is None or is_none(entry.node)):
        peak = Known(parameters[key])
    return Known(Schedule(name.value, key, peak), name.at)
