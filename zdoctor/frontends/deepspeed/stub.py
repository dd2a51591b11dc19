"""Model `deepspeed.initialize` and the engine that it returns, in a custom training loop."""

from __future__ import annotations

from zdoctor.frontends import optimizers
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import accumulation
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.model_tags import wrapper
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub
from zdoctor.model.setup import Reader, Setup, Trait
from zdoctor.model.values import Absent, Known, Location, Unknown, Value
from zdoctor.parsers.tree import Map, Node, Scalar, Seq, UnknownNode, is_none, one_or_many

ENGINE = "deepspeed.DeepSpeedEngine"
_LAYER_TRAITS: dict[str, Trait] = {".PipelineModule": "pipeline", ".MoE": "moe"}


class DeepSpeedStub(PackageStub):
    """Creates a Setup for each `deepspeed.initialize`, and records the calls on its engine."""

    def __init__(self, program: Program, loop: LoopStub) -> None:
        self._program, self._loop = program, loop
        self._traits: dict[Trait, Value[object]] = {}
        # The optimizers and schedulers that `initialize` returned. The engine steps these itself.
        self._stepped: dict[Node, tuple[str, Setup]] = {}

    def constructed(self, instance: Instance) -> None:
        for name in instance.externals:
            for ending, trait in _LAYER_TRAITS.items():
                if name.startswith("deepspeed.") and name.endswith(ending):
                    is_certain = not self._program.interpreter.context.guards
                    unknown = Unknown(
                        f"the outcome of the condition under which the {ending[1:]} at "
                        f"{instance.at} is created"
                    )
                    self._traits[trait] = Known(True, instance.at) if is_certain else unknown

    def call(self, name: str, arguments: Arguments) -> Node | None:
        if name != "deepspeed.initialize":
            return None
        program, at = self._program, arguments.at or Location(self._program.entry)
        setup = program.new_setup("deepspeed", at)
        setup.engine = Known("deepspeed", at)
        setup.traits.update(self._traits)
        if "pipeline" in self._traits or not all(
            is_none(arguments.node(k)) for k in ("mpu", "mesh_param")
        ):
            setup.data_parallel_size = Unknown(
                "the data-parallel size, which zdoctor cannot derive for a model-parallel job"
            )

        config = self._config(arguments, at)
        reader: Reader = "json"
        if isinstance(config, Scalar):
            config, reader = program.references.load(config, at, "deepspeed", "hjson"), "deepspeed"
        read_config(config, setup, program.workspace, reader)

        optimizer = arguments.node("optimizer", 2)
        scheduler = arguments.node("lr_scheduler", 5)
        optimizers.read_from_code(optimizer, scheduler, setup)
        if not isinstance(scheduler, Instance):
            scheduler = UnknownNode(at)
        if not (
            isinstance(setup.code_schedule, Absent) and isinstance(setup.config_schedule, Absent)
        ):
            self._stepped[scheduler] = "scheduler", setup
        if not is_none(optimizer) and not self._may_have_moe_groups(optimizer):
            setup.traits["plain-parameter-groups"] = Known(True, optimizer.at if optimizer else at)
        # A model with no optimizer and no parameters to train is used for inference.
        setup.trains = not (is_none(optimizer) and is_none(arguments.node("model_parameters", 3)))
        setup.trains |= isinstance(setup.config_optimizer, Known)

        model = arguments.node("model", 1) or UnknownNode(at)
        engine = wrapper(ENGINE, model, at)
        self._loop.wrap(setup, model, engine, at)
        return Seq(at, [engine, self._engine_optimizer(setup), UnknownNode(at), scheduler], "tuple")

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if name == "step" and owner in self._stepped:
            what, setup = self._stepped[owner]
            self._program.record("step", what, arguments.at, [setup], taken_at=None)
        wrap = self._loop.wrap_of(owner)
        if wrap is None or not (isinstance(owner, Instance) and owner.cls.name == ENGINE):
            return None
        at, setups = arguments.at, [wrap.setup]
        if name == "backward":
            scales = is_none(arguments.node("scale_wrt_gas"))
            loss = arguments.node("loss", 0) if scales else None
            self._loop.backward("engine", loss or UnknownNode(at), at, setups)
        elif name == "step":
            self._program.record("step", "engine", at, setups)
        elif name in ("save_checkpoint", "save_16bit_model", "load_checkpoint"):
            is_tested = name == "save_16bit_model" and not arguments.is_discarded
            self._program.record("joint-save", name, at, setups, is_tested=is_tested)
        elif name == "gradient_accumulation_steps":
            return accumulation.steps_of(wrap.setup, at)
        elif name == "zero_optimization_stage":
            stage = wrap.setup.zero_stage
            return Scalar(stage.value, stage.at) if isinstance(stage, Known) else None
        return None

    def _may_have_moe_groups(self, optimizer: Node | None) -> bool:
        groups = optimizer.arguments.node("params", 0) if isinstance(optimizer, Instance) else None
        is_marked = any(isinstance(each, Map) and each.get("moe") for each in one_or_many(groups))
        return is_marked or self._program.may_have_used("deepspeed.moe.utils.*", "moe=")

    def _engine_optimizer(self, setup: Setup) -> Node:
        self._stepped[node := UnknownNode(setup.at)] = "optimizer", setup
        return node

    def _config(self, arguments: Arguments, at: Location) -> Node:
        """Return the config or its path, from the keywords or from `args.deepspeed_config`."""
        for key in ("config", "config_params"):
            if (node := arguments.node(key)) and not is_none(node):
                return node
        options = arguments.node("args", 0)
        if options and not is_none(options):
            node = self._program.interpreter.attribute(options, "deepspeed_config", at)
            if not is_none(node):
                return node
        return UnknownNode(
            at, "the DeepSpeed config: pass the shell script that starts the job too"
        )
