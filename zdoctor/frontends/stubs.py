"""Loads each framework's stubs into the interpreter when a program first imports the framework."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from zdoctor.frontends.program import Program
from zdoctor.frontends.registry import FRONTENDS, Frontend, find_frontend
from zdoctor.frontends.release_stub import ReleaseStub
from zdoctor.frontends.torch.data import DataStub
from zdoctor.frontends.torch.devices import DeviceStub
from zdoctor.frontends.torch.forward import ForwardStub
from zdoctor.frontends.torch.freezing import FreezingStub
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.modules import ModuleStub
from zdoctor.frontends.torch.progress import Progress
from zdoctor.frontends.torch.ranks import RankStub
from zdoctor.frontends.torch.weights import WeightsStub
from zdoctor.frontends.torch.wrappers import WrapperStub
from zdoctor.interpreter.python.objects import Instance, PackageStub
from zdoctor.model.values import Location

if TYPE_CHECKING:
    from zdoctor.frontends.lightning.stub import LightningStub
    from zdoctor.frontends.transformers.stub import TransformersStub


class PackageStubs(PackageStub):
    """The stubs of one program: those for torch, and those of `FRONTENDS` that the program imports.

    This class is a stub itself, so that it can see each framework's objects being created.
    """

    def __init__(self, program: Program) -> None:
        self._program, interpreter = program, program.interpreter
        forward, ranks = ForwardStub(program), RankStub(program)
        loop = LoopStub(program, forward)
        weights = WeightsStub(program, loop)
        devices = DeviceStub(program)
        self._releases = ReleaseStub(program)
        self._progress = Progress(program)
        program.on_record.append(self._progress.recorded)
        # The stubs that can be referred to by name.
        self.loaded: dict[str, Any] = {"loop": loop, "weights": weights}
        interpreter.stubs += [
            self,
            self._releases,
            ranks,
            loop,
            weights,
            WrapperStub(program, loop, devices),
            DataStub(program),
            devices,
            FreezingStub(program, loop),
            forward,
            ModuleStub(interpreter),
        ]
        interpreter.importer.on_external = self._on_import

    def constructed(self, instance: Instance) -> None:
        # A stub may keep track of its package's object, and would not see it in a reused module.
        packages = (name.partition(".")[0] for name in instance.externals)
        if instance.is_constructed and any(p == "argparse" or find_frontend(p) for p in packages):
            self._program.interpreter.importer.depends_on_job()

    def load(self, name: str) -> Any:
        """Return the stub with this name, after loading its frontend if necessary."""
        self._load(next(f for f in FRONTENDS if any(stub.name == name for stub in f.stubs)))
        return self.loaded[name]

    def finish(self) -> None:
        """Tell each loaded stub that has a `finish` method that the program has ended."""
        for frontend in FRONTENDS:
            for stub in frontend.stubs:
                if finish := getattr(self.loaded.get(stub.name), "finish", None):
                    finish()
        self._progress.finish()

    @property
    def lightning(self) -> LightningStub:
        return cast("LightningStub", self.load("lightning"))

    @property
    def transformers(self) -> TransformersStub:
        return cast("TransformersStub", self.load("transformers"))

    def _load(self, frontend: Frontend) -> None:
        for package in frontend.requires:
            self._on_import(package, None)
        for name, cls, takes in frontend.stubs:
            if name not in self.loaded:
                stub = resolve_name(cls)(self._program, *(self.loaded[each] for each in takes))
                self.loaded[name] = stub
                # ForwardStub and ModuleStub handle any `nn.Module`, so they must stay last.
                self._program.interpreter.stubs.insert(-2, stub)

    def _on_import(self, name: str, at: Location | None) -> None:
        if frontend := find_frontend(name.partition(".")[0]):
            self._load(frontend)
        self._releases.imported(name, at)
