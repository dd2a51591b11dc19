"""Listens to what a program does with an Accelerator."""

from __future__ import annotations

from zdoctor.facts import facts, removals
from zdoctor.frontends import optimizers, read, signatures
from zdoctor.frontends.accelerate import config, plugins
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.deepspeed.filling import filled
from zdoctor.frontends.deepspeed.script import ENGINE
from zdoctor.frontends.launch.start import LAUNCH_NEEDED
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import data, modules, policies
from zdoctor.frontends.torch.loop import LoopLibrary, is_optimizer
from zdoctor.frontends.torch.weights import WeightsLibrary
from zdoctor.frontends.torch.wrappers import finds_unused
from zdoctor.frontends.torch.wraps import Loaded, marks, wrapper
from zdoctor.model.values import Absent, Known, Location, Unknown, Value, first_set, or_default
from zdoctor.syntax.python.objects import Arguments, Class, Instance, Library
from zdoctor.syntax.tree import (
    Entry,
    Map,
    Node,
    Opaque,
    Scalar,
    Seq,
    is_none,
    one_or_many,
    unseen_slots,
)

_WRAPPERS = {
    "ddp": "torch.nn.parallel.DistributedDataParallel",
    "fsdp": "torch.distributed.fsdp.FullyShardedDataParallel",
    "deepspeed": ENGINE,
}
_JOINT = ("save_state", "load_state", "get_state_dict", "save_model")


class AccelerateLibrary(Library):
    def __init__(self, program: Program, loop: LoopLibrary, weights: WeightsLibrary) -> None:
        self._program, self._loop, self._weights = program, loop, weights
        self._jobs: dict[Node, _Job] = {}

    def constructed(self, instance: Instance) -> None:
        if any(
            n.startswith("accelerate.") and n.endswith(".Accelerator") for n in instance.externals
        ):
            self._jobs[instance] = _Job(self._program, instance)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if owner in self._jobs and name == "num_processes":
            size = self._jobs[owner].setup.data_parallel_size
            return Scalar(size.value, at) if isinstance(size, Known) else None
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if (job := self._jobs.get(owner)) is None:
            return None
        at, setups, first = arguments.at, [job.setup], next(iter(arguments.positional), None)
        if name in ("prepare", "prepare_model", "prepare_data_loader"):
            return self._prepare(job, arguments)
        if name == "unwrap_model" and first:
            wrap = self._loop.wrap_of(first)
            return wrap.inner if wrap else first
        if name == "backward":
            self._loop.backward("accelerator", first or Opaque(at), at, setups)
        elif name in ("clip_grad_norm_", "clip_grad_value_"):
            amount = arguments.node("max_norm", 1) or arguments.node("clip_value")
            self._loop.clip(f"accelerator-{name.split('_')[2]}", at, amount, setups)
        elif name in _JOINT:
            self._program.record("joint-save", name, at, setups)
        elif name == "save":
            self._weights.save(name, first, arguments.node("f", 1), at)
        return None

    def _prepare(self, job: _Job, arguments: Arguments) -> Node:
        given, setup, at = arguments.positional, job.setup, arguments.at
        if arguments.more:
            job.is_vague = True
            return Opaque(at)
        models = [
            node
            for node in given
            if modules.is_module(node) or marks(Loaded, node) and not _is_other(node)
        ]
        self._program.record("prepare", "prepare", at, [setup], models=len(models))
        job.loaders += [node for node in given if data.is_loader(node)]
        job.is_vague |= any(node not in models and not _is_other(node) for node in given)
        for node in given:
            sampler = (
                node.arguments.node("sampler", 3)
                if isinstance(node, Instance) and data.is_loader(node)
                else None
            )
            if isinstance(sampler, Instance) and sampler.name == "DistributedSampler":
                self._program.record(
                    "make-loader", "sharded-twice", sampler.at, [setup], prepared_at=at
                )
            elif _is_scheduler(node) and data.PREPARED in node.marks:
                self._program.record("call", "sized-by-shard", node.at, [setup], prepared_at=at)
        if models and not job.is_prepared:
            job.prepare(models[0], given)
        results = [self._prepared(job, node, node in models, at) for node in given]
        return results[0] if len(results) == 1 else Seq(at, results, "tuple")

    def _prepared(self, job: _Job, node: Node, is_model: bool, at: Location | None) -> Node:
        engine = job.setup.engine
        if not is_model or self._loop.wrap_of(node):
            return data.prepared(node)
        name = _WRAPPERS.get(engine.value) if isinstance(engine, Known) else None
        is_single = (
            isinstance(job.setup.is_distributed, Known) and not job.setup.is_distributed.value
        )
        outer = wrapper(name, node, at) if name and not is_single else node
        self._loop.wrap(job.setup, node, outer, at)
        return outer


def _is_other(node: Node) -> bool:
    """Whether it is certainly an optimizer, a scheduler or a loader."""
    return is_optimizer(node) or data.is_loader(node) or _is_scheduler(node)


def _is_scheduler(node: Node) -> bool:
    name = str(getattr(node, "name", ""))
    return "chedule" in name or name.endswith("LR")


class _Job:
    def __init__(self, program: Program, accelerator: Instance) -> None:
        self._program, self._given = program, accelerator.arguments
        self.loaders: list[Node] = []
        # `prepare` was given something that we cannot tell the kind of.
        self.is_vague = self.is_prepared = False
        setup = self.setup = program.new_setup("accelerate", accelerator.at)
        setup.trains = False
        setup.arguments = read.settings(self._given.keywords)
        if not isinstance(accelerator.cls, Class):
            valid = facts("accelerate")["accelerator"]
            signatures.check(
                self._given.keywords,
                "Accelerator",
                "accelerate",
                valid,
                removals.ACCELERATOR,
                setup,
                program.workspace,
            )
        self._options = program.start.accelerate or Map(None)
        self._plugin = self._given.node("deepspeed_plugin") or self._given.node("deepspeed_plugins")
        self._fsdp = self._given.node("fsdp_plugin")
        self._read_engine()
        setup.precision = first_set(
            setup.arguments.text("mixed_precision"),
            read.value(self._options.get("mixed_precision"), read.text),
        )
        setup.asked_accumulation = setup.arguments.integer("gradient_accumulation_steps")
        setup.accumulation = or_default(setup.asked_accumulation, 1)
        setup.finds_unused = Known(False)
        for handler in one_or_many(self._given.node("kwargs_handlers")):
            if not isinstance(handler, Instance):
                setup.finds_unused = read.unknown(handler)
            elif handler.name == "DistributedDataParallelKwargs":
                setup.finds_unused = finds_unused(handler.arguments)

    def _read_engine(self) -> None:
        setup, start = self.setup, self._program.start
        if not is_none(self._plugin) and self._plugin:
            is_sure = isinstance(self._plugin, Instance)
            setup.engine = (
                Known("deepspeed", self._plugin.at) if is_sure else read.unknown(self._plugin)
            )
        elif isinstance(self._fsdp, Instance):
            own = Map(self._fsdp.at)
            for key, entry in self._fsdp.arguments.keywords.entries():
                name = str(key).removeprefix("fsdp_").replace("cls_names", "layer_cls")
                own.slots[f"fsdp_{name}"] = entry
            own.slots["distributed_type"] = Entry(self._fsdp.at, Scalar("FSDP"))
            if start.launcher is None:
                self._options = Map(None, unseen_slots(Opaque(None, LAUNCH_NEEDED.needs)))
                own.slots.setdefault("fsdp_version", Entry(None, Scalar(1)))
            self._options = read.overlay(self._options, own)
            setup.engine = config.engine(self._options)
        elif self._fsdp and not is_none(self._fsdp):
            setup.engine = read.unknown(self._fsdp)
        elif start.accelerate:
            setup.engine = or_default(config.engine(self._options), "ddp")
        elif start.launcher:
            setup.engine = Known("other" if start.is_one_process else "ddp", start.launcher.at)
        else:
            setup.engine = LAUNCH_NEEDED
        if isinstance(setup.engine, Known) and setup.engine.value == "other":
            setup.is_distributed = Known(False)
        if isinstance(setup.engine, Known) and setup.engine.value.startswith("fsdp"):
            plugins.read_fsdp(self._options, setup, keeps_parameters=start.accelerate is not None)

    def prepare(self, model: Node, together: list[Node]) -> None:
        self.is_prepared = self.setup.trains = True
        setup = self.setup
        optimizer = next(filter(is_optimizer, together), None)
        others = (node for node in together if _is_other(node) and not data.is_loader(node))
        scheduler = next((node for node in others if node is not optimizer), None)
        optimizers.read_from_code(optimizer, scheduler, setup)
        if self.is_vague and isinstance(setup.code_optimizer, Absent):
            setup.code_optimizer = Unknown(f"what is prepared beside the model made at {model.at}")
        if isinstance(setup.engine, Known) and setup.engine.value == "deepspeed":
            self._read_deepspeed(model, optimizer, scheduler)
        elif isinstance(setup.fsdp_wraps_layers, Known) and setup.fsdp_wraps_layers.value:
            if "SIZE" not in str(setup.fsdp["auto_wrap_policy"]).upper():
                setup.missing_wrap_classes += policies.missing_classes(
                    setup.fsdp["transformer_layer_cls_to_wrap"], model
                )

    def _read_deepspeed(self, model: Node, optimizer: Node | None, scheduler: Node | None) -> None:
        setup, program, options, given = self.setup, self._program, self._options, None
        if isinstance(self._plugin, Instance):
            options = read.overlay(options, self._plugin.arguments.keywords)
            given = read.stated(self._plugin.arguments.entry("hf_ds_config", 0))
        tree = plugins.deepspeed_config(options, given, program.references, setup)
        tree = plugins.with_precision(tree, setup.precision)

        def entry(value: Value[object], default: object = None) -> Entry:
            if isinstance(value, Unknown):
                return Entry(None, Opaque(None, value.needs))
            return (
                Entry(value.at, Scalar(value.value, value.origin))
                if isinstance(value, Known)
                else Entry(None, Scalar(default))
            )

        unseen = Entry(None, Opaque(None, "the batch size that Accelerate takes from the loaders"))
        values = {
            "gradient_accumulation_steps": (
                "gradient_accumulation_steps",
                entry(setup.asked_accumulation, 1),
            )
        }
        values["gradient_clipping"] = "gradient_clipping", Entry(None, Scalar(1.0))
        values["train_batch_size"] = "the batch size", unseen
        for name in ("fp16", "bf16"):
            is_on = read.value(entry(setup.precision, "no"), name.__eq__)
            values[f"{name}.enabled"] = "mixed_precision", entry(is_on)
        loaders = [data.describe(loader, program) for loader in self.loaders]
        if loaders or self.is_vague or program.mentions("train_micro_batch_size_per_gpu"):
            is_one = len(loaders) == 1 and isinstance(loaders[0], Known)
            size = (
                entry(loaders[0].value.batch_size)
                if is_one and isinstance(loaders[0], Known)
                else unseen
            )
            values["train_micro_batch_size_per_gpu"] = "the loader's batch size", size
        is_plain = isinstance(model, Instance) and all(
            n.startswith("torch.nn.") for n in model.externals
        )
        if not (
            is_plain
            and isinstance(model, Instance)
            and not (model.node("config") or model.method("config"))
        ):
            values.update(plugins.left_to_the_model())
        later = Entry(None, Opaque(None, "the settings of DummyOptim and DummyScheduler"))
        for name in ("lr", "weight_decay"):
            stated = optimizer.arguments.entry(name) if isinstance(optimizer, Instance) else None
            values[f"optimizer.params.{name}"] = name, stated or later
        for name in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"):
            values[f"scheduler.params.{name}"] = name, later
        read_config(filled(tree, values, setup), setup, program.workspace, "json")
        setup.accumulation = or_default(setup.accumulation, 1)
