"""Resolves a Trainer's or a Fabric's strategy, and the DeepSpeed config that it ends up with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from zdoctor.facts import facts
from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.config import offloads, read_config, zero_stage
from zdoctor.frontends.lightning.arguments import check_strategy
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.program import CONFIG_VARIABLE, Program
from zdoctor.interpreter.python.objects import Arguments, Class, External, Function, Instance
from zdoctor.interpreter.python.operators import truth, unknown
from zdoctor.model.setup import Engine, IgnoredArgument, Setup
from zdoctor.model.values import Known, Location, Unknown, Value, convert, or_default
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, UnknownNode, is_none, text_of

# Set on a strategy whose config came from the user, with the location at which it was passed.
GIVEN_CONFIG = "<given config>"
_ZERO = "zero_optimization"
_OPTIMIZER, _PARAM = f"{_ZERO}.offload_optimizer", f"{_ZERO}.offload_param"
# The arguments that only affect Lightning's generated config, and the key that each one sets.
_CONFIG_KEYS = {
    **{
        name: f"{section}.{name}".lstrip(".")
        for section, names in {
            "": "zero_allow_untested_optimizer",
            _ZERO: "stage contiguous_gradients overlap_comm allgather_partitions reduce_scatter "
            "allgather_bucket_size reduce_bucket_size sub_group_size",
            _OPTIMIZER: "nvme_path pin_memory",
            _PARAM: "max_in_cpu",
            "aio": "block_size queue_depth single_submit overlap_events thread_count",
            "activation_checkpointing": "partition_activations cpu_checkpointing "
            "contiguous_memory_optimization synchronize_checkpoint_boundary",
        }.items()
        for name in names.split()
    },
    "offload_optimizer": _OPTIMIZER,
    "offload_optimizer_device": f"{_OPTIMIZER}.device",
    "optimizer_buffer_count": f"{_OPTIMIZER}.buffer_count",
    "offload_parameters": _PARAM,
    "offload_params_device": f"{_PARAM}.device",
    "params_buffer_count": f"{_PARAM}.buffer_count",
    "params_buffer_size": f"{_PARAM}.buffer_size",
    "logging_batch_size_per_gpu": "train_micro_batch_size_per_gpu",
}
_FP16_ARGUMENTS = (
    "loss_scale",
    "initial_scale_power",
    "loss_scale_window",
    "hysteresis",
    "min_loss_scale",
)
# A made-up class name for strategy="auto", which means DDP on more than one device.
AUTOMATIC = "AutomaticStrategy"
_ENGINES: dict[str, Engine] = {
    "DeepSpeedStrategy": "deepspeed",
    "FSDPStrategy": "fsdp",
    "DDPStrategy": "ddp",
    "ModelParallelStrategy": "model-parallel",
    AUTOMATIC: "ddp",
}


def choose(owner: Instance, program: Program) -> None:
    """Set `owner.strategy` to a strategy object, resolving a name such as "ddp" if one is given."""
    known = facts("lightning")
    registry = (known["fabric"] if is_a(owner, "Fabric") else known)["registry"]

    def resolve(node: Node, at: Location | None) -> Node:
        if isinstance(node, UnknownNode) and node.options:
            options = (resolve(option or Scalar("auto"), at) for option in node.options)
            return UnknownNode(at, node.needs, tuple(options))
        if (name := "auto" if is_none(node) else text_of(node)) is None:
            return node
        check_strategy(name, at, owner, program)
        registered: Any = (
            {"class": AUTOMATIC, "arguments": {}} if name == "auto" else registry.get(name.lower())
        )
        if registered is None:
            return UnknownNode(
                at, f"the class of the strategy {name!r}, which is not a built-in name"
            )
        arguments = Arguments(node.at or at)
        for key, raw in registered["arguments"].items():
            arguments.keywords.slots[key] = Entry(at, Scalar(raw, node.at))
        return program.interpreter.call(
            External(f"lightning.pytorch.strategies.{registered['class']}"), arguments
        )

    given = owner.arguments.entry("strategy") or Entry(None, Scalar("auto"))
    owner.slots["strategy"] = given._replace(node=resolve(given.node, given.at))


def engine(entry: Entry) -> Value[Engine]:
    """Return the engine of a strategy, or Unknown for a subclass that defines its own methods."""

    def of(node: Node | None) -> Value[Engine]:
        if node is None or isinstance(node, Scalar):
            return Known("other", entry.at)
        name = lightning_class(node)
        if name is None or not isinstance(node, Instance):
            return read.unknown(node)
        lineage = node.cls.mro if isinstance(node.cls, Class) else []
        members = [e.node for cls in lineage if isinstance(cls, Class) for _, e in cls.entries()]
        if name in _ENGINES and any(
            isinstance(f, Function) and f.name != "__init__" for f in members
        ):
            return Unknown(f"to know how the subclass {node.name} at {node.cls.at} changes {name}")
        return Known(_ENGINES.get(name, "other"), entry.at, node.at)

    return read.common_value(entry.node, of)


def spawns(entry: Entry) -> Value[bool]:
    """Return whether a strategy starts its ranks with "spawn" or "forkserver", and so pickles."""

    def of(node: Node | None) -> Value[bool]:
        if is_a(node, "DDPStrategy"):
            method = read.value(node.arguments.entry("start_method"), read.text)
            return or_default(convert(method, lambda m: m in ("spawn", "forkserver")), False)
        if node is None or isinstance(node, Scalar) or lightning_class(node):
            return Known(False)
        return read.unknown(node)

    return read.common_value(entry.node, of)


def read_deepspeed(owner: Instance, program: Program, setup: Setup) -> Node:
    """Read the final DeepSpeed config of a Trainer or a Fabric into `setup`, and return it."""
    chosen = owner.slots["strategy"].node
    config: Node = unknown(chosen.at, chosen)
    if isinstance(setup.engine, Known) and isinstance(chosen, Instance):
        config = chosen.node("config") or config
        setup.ignored_arguments += ignored_arguments(chosen, config)
        given = chosen.get(GIVEN_CONFIG)
        setup.config_given_at = given.at if given else None
        config = with_precision(config, chosen, setup.precision)
    read_config(config, setup, program.workspace, "json")
    return config


def configure_deepspeed(strategy: Instance, program: Program) -> None:
    """Set `strategy.config` as DeepSpeedStrategy does, since scripts often edit it afterwards."""
    given = strategy.arguments.entry("config")
    if given is None or is_none(given.node):
        given = program.environment.slots.get(CONFIG_VARIABLE)
    if given is None or is_none(given.node):
        strategy.slots["config"] = Entry(strategy.at, _default_config(strategy))
        return
    config, at = given.node, given.at or strategy.at or Location(program.entry)
    if isinstance(config, Scalar):
        config = program.references.load(config, at, "deepspeed", "json")
    strategy.slots["config"] = strategy.slots[GIVEN_CONFIG] = Entry(at, config)


def _default_config(strategy: Instance) -> Node:
    """Return the keys that rules read of the config that Lightning generates from the arguments."""
    config, zero = Map(strategy.at), Map(strategy.at)
    micro_batch = _argument(strategy, "logging_batch_size_per_gpu")
    if text_of(micro_batch.node) != "auto" and not is_none(micro_batch.node):
        config.slots["train_micro_batch_size_per_gpu"] = micro_batch
    zero.slots["stage"] = _argument(strategy, "stage")
    for switch, key, device in (
        ("offload_optimizer", "offload_optimizer", "offload_optimizer_device"),
        ("offload_parameters", "offload_param", "offload_params_device"),
    ):
        on = _argument(strategy, switch)
        where = Entry(on.at, _argument(strategy, device).node)
        if isinstance(where.node, Scalar) and where.node.at is None:
            where.node.at = on.node.at
        _add_if(zero, key, on, Map(on.at, Slots([("device", where)])))
    config.slots["zero_allow_untested_optimizer"] = _argument(
        strategy, "zero_allow_untested_optimizer"
    )
    for key in ("offload_optimizer", "offload_param"):
        if isinstance(block := zero.node(key), Map):
            block.slots["nvme_path"] = _argument(strategy, "nvme_path")
    _add_if(config, _ZERO, _argument(strategy, _ZERO), zero)
    return config


def _add_if(section: Map, key: str, switch: Entry, node: Node) -> None:
    """Set `section[key]` if `switch` is true, or to a maybe-absent value if `switch` is unknown."""
    if (answer := truth(switch.node)) is None:
        node = UnknownNode(switch.at, read.unknown(switch.node).needs, (node, None))
    if answer is not False:
        section.slots[key] = Entry(switch.at, node)


def _argument(strategy: Instance, name: str) -> Entry:
    default = facts("lightning")["deepspeed_strategy"][name]
    return strategy.arguments.entry(name) or Entry(None, Scalar(default))


def with_precision(config: Node, strategy: Instance, precision: Value[str]) -> Node:
    """Return `config` with the `fp16` or `bf16` section that Lightning adds for `precision`."""
    if not isinstance(config, Map):
        return config
    result = Map(config.at, Slots(config.slots.items()))
    result.duplicates = config.duplicates
    for key, prefix in (("fp16", "16-"), ("bf16", "bf16-")):
        if config.get(key):
            continue
        if isinstance(precision, Unknown):
            enabled = Entry(None, UnknownNode(None, precision.needs))
        elif isinstance(precision, Known) and precision.value.startswith(prefix):
            enabled = Entry(precision.at, Scalar(True, precision.origin))
        else:
            continue
        block = Map(enabled.at, Slots([("enabled", enabled)]))
        for name in _FP16_ARGUMENTS if key == "fp16" else ():
            block.slots[name] = _argument(strategy, name)
        result.slots[key] = Entry(enabled.at, block)
    return result


def ignored_arguments(strategy: Instance, config: Node) -> Iterator[IgnoredArgument]:
    """Yield the DeepSpeedStrategy arguments that have no effect because a config was given."""
    if GIVEN_CONFIG not in strategy.slots:
        return
    keys = dict(_CONFIG_KEYS)
    if isinstance(config, Map) and "fp16" in config.slots:
        keys.update((name, f"fp16.{name}") for name in _FP16_ARGUMENTS)
    for name, entry in strategy.arguments.keywords.entries():
        if (key := keys.get(str(name))) is None:
            continue
        used: Value[object] = read.value(read.lookup(config, key), read.anything)
        if name == "stage":
            used = zero_stage(config)
        elif key in (_OPTIMIZER, _PARAM):
            used = offloads(config, key.rpartition("_")[2])
        value = read.value(entry, read.anything)
        is_default = read.data(entry.node) == facts("lightning")["deepspeed_strategy"][name]
        # `--print_config` writes out every default, so a default value shows no intent.
        if name == "stage" or not is_default:
            yield IgnoredArgument(str(name), value, entry.at, key, used, is_default)
