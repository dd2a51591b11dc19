"""DDP, FSDP and `fully_shard`, applied by the user's own code."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import modules, policies
from zdoctor.frontends.torch.loop import LoopLibrary
from zdoctor.frontends.torch.ranks import RankLibrary
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, or_default
from zdoctor.syntax.python.objects import Arguments, Instance, Library
from zdoctor.syntax.tree import Entry, Node, Opaque, one_or_many


class WrapperLibrary(Library):
    def __init__(self, program: Program, loop: LoopLibrary, ranks: RankLibrary) -> None:
        self._program, self._loop, self._ranks = program, loop, ranks
        self._sharded: Setup | None = None

    def constructed(self, instance: Instance) -> None:
        names, given = instance.externals, instance.arguments
        is_ddp = any(name.endswith(".DistributedDataParallel") for name in names)
        if not (is_ddp or any(name.endswith(".FullyShardedDataParallel") for name in names)):
            return
        if (
            not names[0].startswith("torch.")
            or "configure_model" in self._program.machine.context.within
        ):
            return
        inner = given.node("module", 0) or Opaque(instance.at)
        instance.slots["module"] = Entry(instance.at, inner)
        setup = self._program.new_setup("torch", instance.at)
        setup.engine = Known("ddp" if is_ddp else "fsdp", instance.at)
        for device in one_or_many(
            given.node("device_ids", 1) if is_ddp else given.node("device_id")
        ):
            self._ranks.pick_device(device, "device_ids", instance.at)
        if is_ddp:
            setup.finds_unused = finds_unused(given)
        else:
            policies.read_fsdp_arguments(given, inner, setup, keeps_parameters=False)
        self._loop.wrap(setup, inner, instance, instance.at)

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if not (name.startswith("torch.") and name.endswith(".fully_shard")):
            return None
        module, at = arguments.node("module", 0) or Opaque(arguments.at), arguments.at
        if self._program.machine.context.within[:1] == ["configure_model"]:
            return module
        if self._sharded is None:
            self._sharded = self._program.new_setup("torch", at)
            self._sharded.engine, self._sharded.keeps_parameters = Known("fsdp2", at), Known(False)
            self._sharded.fsdp_sharding = Known("FULL_SHARD")
        setup = self._sharded
        earlier = [w for w in self._loop.wraps if w.setup is setup and w.inner is not module]
        parent = next((w for w in earlier if module in modules.parts(w.inner)), None)
        is_container = isinstance(module, Instance) and module.cls.name.endswith(
            ("ModuleList", "ModuleDict")
        )
        self._program.record(
            "wrap",
            "fully_shard",
            at,
            [setup],
            parent_at=parent and parent.at,
            is_container=is_container,
        )
        setup.fsdp_wraps_layers = Known(bool(earlier or self._program.machine.context.loops), at)
        self._loop.wrap(setup, module, module, at)
        return module


def finds_unused(given: Arguments) -> Value[bool]:
    """A static graph allows for unused parameters as well."""
    static = read.value(given.entry("static_graph"), bool)
    if not isinstance(or_default(static, False), Known) or (
        isinstance(static, Known) and static.value
    ):
        return static
    return or_default(read.value(given.entry("find_unused_parameters"), bool), False)
