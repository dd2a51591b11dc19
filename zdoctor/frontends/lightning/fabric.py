"""The stub for Lightning Fabric."""

from __future__ import annotations

from zdoctor.frontends import optimizers, read
from zdoctor.frontends.lightning import devices, strategy
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import data
from zdoctor.frontends.torch.loop import LoopStub, is_optimizer
from zdoctor.frontends.torch.model_tags import Parameters, taints, wrapper
from zdoctor.interpreter.python.objects import Arguments, Bound, Function, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, or_default
from zdoctor.parsers.tree import Node, Scalar, Seq, UnknownNode, text_of


class FabricStub(PackageStub):
    """Creates a Setup for each `Fabric(...)`, and records the calls of its methods as actions."""

    def __init__(self, program: Program, loop: LoopStub) -> None:
        self._program, self._loop = program, loop
        self._setups: dict[Node, Setup] = {}

    def constructed(self, instance: Instance) -> None:
        if is_a(instance, "Fabric"):
            if flags := self._program.start.fabric:
                instance.arguments.keywords = read.overlay(instance.arguments.keywords, flags)
            strategy.choose(instance, self._program)
            setup = self._setups[instance] = self._program.new_setup("fabric", instance.at)
            devices.read_devices(instance, self._program, setup)
            setup.trains = False

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at, first = arguments.at, next(iter(arguments.positional), None)
        if name == "mark_forward_method":
            method = text_of(first) or getattr(getattr(first, "function", first), "name", "")
            self._program.record("call", name, at, method=method)
        if (setup := self._setups.get(owner)) is None or not isinstance(owner, Instance):
            return None
        if name == "launch":
            self._program.record("call", name, at, [setup])
            if isinstance(first, Function | Bound):
                rest = Arguments(
                    at, [owner, *arguments.positional[1:]], arguments.keywords, arguments.more
                )
                return self._program.interpreter.call(first, rest)
        elif name in ("setup", "setup_module") and first:
            return self._set_up(owner, setup, arguments)
        elif name == "setup_optimizers" and first:
            self._record_optimizers(setup, name, arguments)
            return (
                first if len(arguments.positional) == 1 else Seq(at, arguments.positional, "tuple")
            )
        elif name == "setup_dataloaders" and first:
            splits = truth(arguments.node("use_distributed_sampler") or Scalar(True))
            loaders = [
                data.prepared(node) if splits is not False else node
                for node in arguments.positional
            ]
            return loaders[0] if len(loaders) == 1 else Seq(at, loaders)
        elif name == "backward":
            self._loop.backward("fabric", first or UnknownNode(at), at, [setup])
        elif name == "clip_gradients":
            self._loop.clip("fabric", at, arguments.node("max_norm"), [setup])
        elif name in ("save", "load"):
            self._program.record("joint-save", f"fabric.{name}", at, [setup], path=text_of(first))
        return None

    def _set_up(self, fabric: Instance, setup: Setup, arguments: Arguments) -> Node:
        """Model `fabric.setup(model, *optimizers)`, and return what that call returns."""
        model, *rest = arguments.positional
        outer = wrapper("lightning.fabric.wrappers._FabricModule", model, arguments.at)
        if not setup.trains:
            setup.trains = True
            scheduler = arguments.node("scheduler")
            optimizers.read_from_code(next(iter(rest), None), scheduler, setup)
            setup.optimizer_count = Known(len(rest), arguments.at)
            devices.read_fsdp(fabric, model, setup)
            if isinstance(setup.engine, Known) and setup.engine.value == "deepspeed":
                strategy.read_deepspeed(fabric, self._program, setup)
                setup.micro_batch = or_default(setup.micro_batch, 1)
                setup.trains = bool(rest) or not isinstance(setup.config_optimizer, Absent)
        if is_a(chosen := fabric.node("strategy"), "ModelParallelStrategy") and (
            shard := chosen.arguments.node("parallelize_fn", 0)
        ):
            self._program.attempt(
                shard, Arguments(arguments.at, [model, UnknownNode(arguments.at)])
            )
        self._loop.wrap(setup, model, outer, arguments.at)
        self._record_optimizers(setup, "setup", arguments)
        results = [outer, *rest, *filter(None, [arguments.node("scheduler")])]
        return Seq(arguments.at, results, "tuple") if rest else outer

    def _record_optimizers(self, setup: Setup, name: str, arguments: Arguments) -> None:
        """Record the optimizers' setup, and whether their parameters predate wrapping."""
        wraps = [wrap for wrap in self._loop.wraps if wrap.setup is setup]
        given = [
            node
            for node in arguments.positional
            if isinstance(node, Instance) and is_optimizer(node)
        ]
        taken = [taint for node in given for taint in taints(Parameters, *node.arguments.nodes())]
        early = [
            taint.at
            for taint in taken
            for wrap in wraps
            if taint.owner is wrap.inner and taint.created_at < wrap.created_at
        ]
        self._program.record(
            "prepare", name, arguments.at, [setup], taken_at=next(iter(early), None)
        )
        if given and isinstance(setup.code_optimizer, Absent):
            setup.code_optimizer = read.common_value(given[0], optimizers.describe)
