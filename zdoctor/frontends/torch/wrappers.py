"""The stub for DDP, FSDP and `fully_shard` where the user's code applies them directly."""

from __future__ import annotations

import re

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules, policies
from zdoctor.frontends.torch.devices import DeviceStub
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub
from zdoctor.model.actions import Guard
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location, Value, or_default
from zdoctor.parsers.tree import Entry, Node, UnknownNode, one_or_many

_SCALAR = re.compile(
    r"Parameter\(\s*\w+\.(tensor\((-?[\d.]|(math|np)\.log)|(ones|zeros)\((\[\]|\(\))\))"
)


class WrapperStub(PackageStub):
    """Creates a Setup for each DDP or FSDP wrapper, and one for all `fully_shard` calls."""

    def __init__(self, program: Program, loop: LoopStub, devices: DeviceStub) -> None:
        self._program, self._loop, self._devices = program, loop, devices
        self._sharded: Setup | None = None
        self._earlier: list[tuple[Node, Location | None, tuple[Guard, ...]]] = []

    def constructed(self, instance: Instance) -> None:
        names, given = instance.externals, instance.arguments
        is_ddp = any(name.endswith(".DistributedDataParallel") for name in names)
        if not (is_ddp or any(name.endswith(".FullyShardedDataParallel") for name in names)):
            return
        if (
            not names[0].startswith("torch.")
            or "configure_model" in self._program.interpreter.context.within
        ):
            return
        inner = given.node("module", 0) or UnknownNode(instance.at)
        instance.slots["module"], instance.replaces = Entry(instance.at, inner), inner
        setup = self._program.new_setup("torch", instance.at)
        setup.engine = Known("ddp" if is_ddp else "fsdp", instance.at)
        for device in one_or_many(
            given.node("device_ids", 1) if is_ddp else given.node("device_id")
        ):
            self._devices.pick(device, "device_ids", instance.at)
        if is_ddp:
            self._devices.pick_for(inner)
            setup.finds_unused = finds_unused(given)
            setup.arguments = read.settings(given.keywords)
        else:
            policies.read_fsdp_arguments(given, inner, setup, keeps_parameters=False)
        self._loop.wrap(setup, inner, instance, instance.at)

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if not (name.startswith("torch.") and name.endswith(".fully_shard")):
            return None
        module, at = arguments.node("module", 0) or UnknownNode(arguments.at), arguments.at
        if self._sharded is None:
            self._sharded = self._program.new_setup("torch", at)
            self._sharded.engine, self._sharded.keeps_parameters = Known("fsdp2", at), Known(False)
            self._sharded.fsdp_sharding = Known("FULL_SHARD")
            # Under a framework, the framework's setup describes the training.
            self._sharded.trains = len(self._program.setups) == 1
        setup = self._sharded
        # Count only modules that were sharded on every path to this call, and ignore repeats.
        guards = tuple(self._program.interpreter.context.guards)
        earlier = [
            (n, sharded_at)
            for n, sharded_at, under in self._earlier
            if guards[: len(under)] == under
        ]
        is_repeat = any(node is module for node, _, _ in self._earlier)
        parents = (
            sharded_at
            for node, sharded_at in earlier
            if not is_repeat and module in modules.parts(node)
        )
        is_container = isinstance(module, Instance) and module.cls.name.endswith(
            ("ModuleList", "ModuleDict")
        )
        self._program.record(
            "wrap",
            "fully_shard",
            at,
            [setup],
            parent_at=next(parents, None),
            is_container=is_container,
        )
        setup.fsdp_wraps_layers = Known(
            bool(self._earlier or self._program.interpreter.context.loops), at
        )
        for part in filter(self._is_scalar_parameter, modules.parts(module)):
            self._program.record("wrap", "scalar", part.at, [setup])
        if setup.trains:
            self._loop.wrap(setup, module, module, at)
        self._earlier.append((module, at, guards))
        return module

    def _is_scalar_parameter(self, node: Node) -> bool:
        """Guess from the source line whether a Parameter is a scalar. Shapes are not tracked."""
        if not (isinstance(node, Instance) and node.cls.name.endswith(".Parameter") and node.at):
            return False
        text = self._program.workspace.files.lines(node.at.path)[node.at.line - 1]
        return bool(_SCALAR.search(text)) and not re.search(
            "view|reshape|squeeze|repeat|expand|None", text
        )


def finds_unused(given: Arguments) -> Value[bool]:
    """Return whether `find_unused_parameters` or `static_graph` allows unused parameters."""
    static = read.value(given.entry("static_graph"), bool)
    if not isinstance(or_default(static, False), Known) or (
        isinstance(static, Known) and static.value
    ):
        return static
    return or_default(read.value(given.entry("find_unused_parameters"), bool), False)
