"""The knowledge of each package, loaded when a program first imports that package."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from zdoctor.facts import removals
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.data import DataLibrary
from zdoctor.frontends.torch.devices import DeviceLibrary
from zdoctor.frontends.torch.forward import ForwardLibrary
from zdoctor.frontends.torch.freezing import FreezingLibrary
from zdoctor.frontends.torch.loop import LoopLibrary
from zdoctor.frontends.torch.modules import ModuleLibrary
from zdoctor.frontends.torch.ranks import RankLibrary
from zdoctor.frontends.torch.weights import WeightsLibrary
from zdoctor.frontends.torch.wrappers import WrapperLibrary
from zdoctor.interpreter.python.objects import External, Library
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Node

if TYPE_CHECKING:
    from zdoctor.frontends.hydra.stub import HydraLibrary
    from zdoctor.frontends.lightning.cli import CliLibrary
    from zdoctor.frontends.lightning.stub import LightningLibrary
    from zdoctor.frontends.transformers.stub import TransformersLibrary

L = TypeVar("L", bound=Library)
_BY_PACKAGE = {
    **dict.fromkeys(("lightning", "pytorch_lightning", "lightning_fabric"), "cli"),
    **dict.fromkeys(("transformers", "trl", "sentence_transformers"), "transformers"),
    **dict.fromkeys(("hydra", "omegaconf"), "hydra"),
    "accelerate": "accelerate",
    "deepspeed": "deepspeed",
}


class Libraries(Library):
    def __init__(self, program: Program) -> None:
        self._program, machine = program, program.machine
        forward, ranks = ForwardLibrary(program), RankLibrary(program)
        self._loop = LoopLibrary(program, forward)
        self._weights = WeightsLibrary(program, self._loop)
        devices = DeviceLibrary(program)
        wrappers = WrapperLibrary(program, self._loop, devices)
        machine.libraries += [
            self,
            ranks,
            self._loop,
            self._weights,
            wrappers,
            DataLibrary(program),
        ]
        machine.libraries += [
            devices,
            FreezingLibrary(program, self._loop),
            forward,
            ModuleLibrary(machine),
        ]
        machine.importer.on_external = self._imported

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
    def lightning(self) -> LightningLibrary:
        from zdoctor.frontends.lightning.fabric import FabricLibrary
        from zdoctor.frontends.lightning.stub import LightningLibrary

        self._add(FabricLibrary(self._program, self._loop))
        return self._add(LightningLibrary(self._program, self._loop))

    @cached_property
    def cli(self) -> CliLibrary:
        from zdoctor.frontends.lightning.cli import CliLibrary

        return self._add(CliLibrary(self._program, self.lightning))

    @cached_property
    def transformers(self) -> TransformersLibrary:
        from zdoctor.frontends.transformers.parser import ParserLibrary
        from zdoctor.frontends.transformers.stub import TransformersLibrary

        self._add(ParserLibrary(self._program))
        return self._add(TransformersLibrary(self._program, self._loop))

    @cached_property
    def hydra(self) -> HydraLibrary:
        from zdoctor.frontends.hydra.stub import HydraLibrary

        return self._add(HydraLibrary(self._program))

    @cached_property
    def accelerate(self) -> Library:
        from zdoctor.frontends.accelerate.stub import AccelerateLibrary

        self._imported("deepspeed", None)
        return self._add(AccelerateLibrary(self._program, self._loop, self._weights))

    @cached_property
    def deepspeed(self) -> Library:
        from zdoctor.frontends.deepspeed.stub import DeepSpeedLibrary

        return self._add(DeepSpeedLibrary(self._program, self._loop))

    def _add(self, library: L) -> L:
        # Before the two that answer for any module.
        self._program.machine.libraries.insert(-2, library)
        return library

    def _imported(self, name: str, at: Location | None) -> None:
        if attribute := _BY_PACKAGE.get(name.partition(".")[0]):
            getattr(self, attribute)
        self._note_removed(name, at)

    def _note_removed(self, name: str, at: Location | None) -> None:
        dotted = name.replace("pytorch_lightning", "lightning.pytorch")
        if dotted in removals.IMPORTS and at:
            self._program.workspace.release(dotted.partition(".")[0], at)
            self._program.record("import", name, at, dotted=dotted)
