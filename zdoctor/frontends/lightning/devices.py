"""Reads the settings that Trainer and Fabric share: devices, nodes, precision and strategy."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.launchers.context import set_size
from zdoctor.frontends.lightning import strategy
from zdoctor.frontends.lightning.arguments import check_precision
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import policies
from zdoctor.frontends.torch.wrappers import finds_unused
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.setup import InvalidValue, Setup
from zdoctor.model.values import Known, Unknown, Value, convert, first_set, or_default
from zdoctor.parsers.tree import Node, one_or_many

_PRECISION_NAMES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}


def read_devices(owner: Instance, program: Program, setup: Setup) -> None:
    """Fill in the engine, precision and world size from `owner`, a Trainer or a Fabric."""
    chosen, arguments = owner.slots["strategy"], read.settings(owner.arguments.keywords)
    setup.arguments, setup.engine, setup.spawns = (
        arguments,
        strategy.engine(chosen),
        strategy.spawns(chosen),
    )
    if isinstance(chosen.node, Instance):
        setup.strategy_arguments = read.settings(chosen.node.arguments.keywords)
        if is_a(chosen.node, "DDPStrategy", strategy.AUTOMATIC):
            setup.finds_unused = finds_unused(chosen.node.arguments)
    setup.precision = convert(
        arguments.text("precision"), lambda name: _PRECISION_NAMES.get(name, name)
    )
    for package in ("lightning", "torch"):
        program.workspace.version_of(package, owner.at)
    check_precision(arguments.text("precision"), setup, program.workspace)

    setup.devices = _devices_per_node(first_set(arguments["devices"], arguments["gpus"]))
    nodes = or_default(arguments.integer("num_nodes"), 1)
    nodes = Known(program.workspace.nodes) if program.workspace.nodes else nodes
    size = program.start.world_size
    if isinstance(setup.devices, Known) and isinstance(nodes, Known):
        size = convert(setup.devices, lambda count: count * max(nodes.value, 1))
    set_size(setup, size := program.workspace.world_size(size))
    if isinstance(size, Known) and size.value == 1:
        setup.is_distributed = Known(False, size.at)
    elif is_a(chosen.node, strategy.AUTOMATIC) and isinstance(setup.data_parallel_size, Unknown):
        setup.is_distributed = setup.data_parallel_size


def read_fsdp(owner: Instance, model: Node, setup: Setup) -> None:
    """Fill in the FSDP settings, if the strategy of `owner` is an FSDPStrategy."""
    if not is_a(chosen := owner.node("strategy"), "FSDPStrategy"):
        return
    policies.read_fsdp_arguments(chosen.arguments, model, setup, keeps_parameters=True)
    saved = setup.strategy_arguments.text("state_dict_type")
    setup.fsdp_state_dict = or_default(
        saved, "full" if setup.framework == "lightning" else "sharded"
    )
    if isinstance(saved, Known) and saved.value not in ("full", "sharded"):
        invalid = InvalidValue(
            "state_dict_type", saved.at, repr(saved.value), '"full" or "sharded"', "Lightning"
        )
        setup.invalid_values.append(invalid)
    for plugin in one_or_many(owner.arguments.node("plugins")):
        name = lightning_class(plugin) or ""
        if name.endswith("Precision") and name != "FSDPPrecision":
            setup.traits["foreign-precision-plugin"] = Known(name, plugin.at)


def _devices_per_node(devices: Value[object]) -> Value[int]:
    """Return the count that `devices` selects, given as a number, a list or a string like "0,1"."""
    if not isinstance(devices, Known):
        return devices
    listed = devices.value
    if isinstance(listed, str) and "," in listed:
        listed = listed.strip(",").split(",")
    count = len(listed) if isinstance(listed, list) else read.integer(listed)
    if count is None or count < 1:
        return Unknown("the number of GPUs: pass --gpus")
    return Known(count, devices.at, devices.origin, devices.lost)
