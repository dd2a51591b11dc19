"""The knowledge of each package, loaded when a program first imports that package."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from zdoctor.facts import removals
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.data import DataStub
from zdoctor.frontends.torch.devices import DeviceStub
from zdoctor.frontends.torch.forward import ForwardStub
from zdoctor.frontends.torch.freezing import FreezingStub
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.modules import ModuleStub
from zdoctor.frontends.torch.ranks import RankStub
from zdoctor.frontends.torch.weights import WeightsStub
from zdoctor.frontends.torch.wrappers import WrapperStub
from zdoctor.interpreter.python.objects import External, PackageStub
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

if TYPE_CHECKING:
    from zdoctor.frontends.hydra.stub import HydraStub
    from zdoctor.frontends.lightning.cli import CliStub
    from zdoctor.frontends.lightning.stub import LightningStub
    from zdoctor.frontends.transformers.stub import TransformersStub

L = TypeVar("L", bound=PackageStub)
_BY_PACKAGE = {
    **dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric"), "cli"),
    **dict.fromkeys(("transformers", "trl", "sentence_transformers"), "transformers"),
    **dict.fromkeys(("hydra", "omegaconf"), "hydra"),
    "accelerate": "accelerate",
    "deepspeed": "deepspeed",
}


class PackageStubs(PackageStub):
    def __init__(self, program: Program) -> None:
        self._program, interpreter = program, program.interpreter
        forward, ranks = ForwardStub(program), RankStub(program)
        self._loop = LoopStub(program, forward)
        self._weights = WeightsStub(program, self._loop)
        devices = DeviceStub(program)
        wrappers = WrapperStub(program, self._loop, devices)
        interpreter.stubs += [
            self,
            ranks,
            self._loop,
            self._weights,
            wrappers,
            DataStub(program),
        ]
        interpreter.stubs += [
            devices,
            FreezingStub(program, self._loop),
            forward,
            ModuleStub(interpreter),
        ]
        interpreter.importer.on_external = self._imported

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if isinstance(owner, External):
            self._note_removed(f"{owner.name}.{name}", at)
        return None

    def finish(self) -> None:
        for name in ("lightning", "transformers"):
            if self.has(name):
                getattr(self, name).finish()

    def has(self, name: str) -> bool:
        return name in vars(self)

    @cached_property
    def lightning(self) -> LightningStub:
        from zdoctor.frontends.lightning.fabric import FabricStub
        from zdoctor.frontends.lightning.stub import LightningStub

        self._add(FabricStub(self._program, self._loop))
        return self._add(LightningStub(self._program, self._loop))

    @cached_property
    def cli(self) -> CliStub:
        from zdoctor.frontends.lightning.cli import CliStub

        return self._add(CliStub(self._program, self.lightning))

    @cached_property
    def transformers(self) -> TransformersStub:
        from zdoctor.frontends.transformers.parser import ParserStub
        from zdoctor.frontends.transformers.stub import TransformersStub

        self._add(ParserStub(self._program))
        return self._add(TransformersStub(self._program, self._loop))

    @cached_property
    def hydra(self) -> HydraStub:
        from zdoctor.frontends.hydra.stub import HydraStub

        return self._add(HydraStub(self._program))

    @cached_property
    def accelerate(self) -> PackageStub:
        from zdoctor.frontends.accelerate.stub import AccelerateStub

        self._imported("deepspeed", None)
        return self._add(AccelerateStub(self._program, self._loop, self._weights))

    @cached_property
    def deepspeed(self) -> PackageStub:
        from zdoctor.frontends.deepspeed.stub import DeepSpeedStub

        return self._add(DeepSpeedStub(self._program, self._loop))

    def _add(self, stub: L) -> L:
        # Before the two that answer for any module.
        self._program.interpreter.stubs.insert(-2, stub)
        return stub

    def _imported(self, name: str, at: Location | None) -> None:
        if attribute := _BY_PACKAGE.get(name.partition(".")[0]):
            getattr(self, attribute)
        self._note_removed(name, at)

    def _note_removed(self, name: str, at: Location | None) -> None:
        dotted = name.replace("pytorch_lightning", "lightning.pytorch")
        if dotted in removals.IMPORTS and at:
            self._program.workspace.release(dotted.partition(".")[0], at)
            self._program.record("import", name, at, dotted=dotted)
