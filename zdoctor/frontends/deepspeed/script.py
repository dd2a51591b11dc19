"""`deepspeed.initialize`, called by the user's own training loop."""

from __future__ import annotations

from zdoctor.frontends import optimizers, read
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.program import Program
from zdoctor.model.setup import Reader, Setup
from zdoctor.model.values import Known, Location, Unknown
from zdoctor.syntax.python.objects import Arguments, Instance, Library
from zdoctor.syntax.tree import Node, Opaque, Scalar, is_none


class DeepSpeedLibrary(Library):
    def __init__(self, program: Program) -> None:
        self._program = program
        self._splits_model = False

    def constructed(self, instance: Instance) -> None:
        self._splits_model |= any(name.endswith(".PipelineModule") for name in instance.externals)

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if name != "deepspeed.initialize":
            return None
        program, at = self._program, arguments.at or Location(self._program.entry)
        setup = Setup("deepspeed", engine=Known("deepspeed", at))
        setup.data_parallel_size = program.workspace.world_size(program.launch.world_size)
        if self._splits_model or not all(is_none(arguments.node(k)) for k in ("mpu", "mesh_param")):
            setup.data_parallel_size = Unknown("the data-parallel size of a model-parallel job")

        config = self._config(arguments, at)
        reader: Reader = "json"
        if isinstance(config, Scalar):
            config, reader = program.references.load(config, at, "deepspeed", "hjson"), "deepspeed"
        read_config(config, setup, program.workspace, reader)

        optimizer = arguments.node("optimizer", 2)
        if not is_none(optimizer):
            setup.code_optimizer = read.agreed(optimizer, optimizers.describe)
            setup.code_optimizer_runs_on_cpu = read.agreed(optimizer, optimizers.runs_on_cpu)
        scheduler = arguments.node("lr_scheduler", 5)
        if scheduler and not is_none(scheduler):
            setup.scheduler_count = Known(1, scheduler.at)
        program.setups.append(setup)
        return Opaque(at)

    def _config(self, arguments: Arguments, at: Location) -> Node:
        for key in ("config", "config_params"):
            if (node := arguments.node(key)) and not is_none(node):
                return node
        options = arguments.node("args", 0)
        if options and not is_none(options):
            node = self._program.machine.attribute(options, "deepspeed_config", at)
            if not is_none(node):
                return node
        return Opaque(at, "the DeepSpeed config: pass the shell script that starts the job too")
