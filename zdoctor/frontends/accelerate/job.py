"""Build the Setup of one `Accelerator`, from its arguments and from what it prepares."""

from __future__ import annotations

from zdoctor.frontends import optimizers, read
from zdoctor.frontends.accelerate import config, plugins
from zdoctor.frontends.deepspeed.auto_values import fill_auto_values
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.launchers.context import LAUNCH_NEEDED
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import data, policies
from zdoctor.frontends.torch.loop import is_optimizer
from zdoctor.frontends.torch.wrappers import finds_unused
from zdoctor.interpreter.python.objects import Instance
from zdoctor.model.values import Absent, Known, Unknown, Value, first_set, or_default
from zdoctor.parsers.tree import (
    Entry,
    Map,
    Node,
    Scalar,
    Slots,
    UnknownNode,
    is_none,
    one_or_many,
    unseen_slots,
)


def is_not_a_model(node: Node) -> bool:
    """Return whether the node is certainly an optimizer, a scheduler or a data loader."""
    return is_optimizer(node) or data.is_loader(node) or is_scheduler(node)


def is_scheduler(node: Node) -> bool:
    name = str(getattr(node, "name", ""))
    return "chedule" in name or name.endswith("LR")


class AcceleratorJob:
    """One `Accelerator` instance and its Setup, which the first prepared model completes."""

    def __init__(self, program: Program, accelerator: Instance) -> None:
        self._program, self._given = program, accelerator.arguments
        self.loaders: list[Node] = []
        # True once `prepare` is given an object whose type cannot be determined.
        self.has_unknown_objects = False
        self.is_prepared = False
        setup = self.setup = program.new_setup("accelerate", accelerator.at)
        setup.trains = False
        setup.arguments = read.settings(self._given.keywords)
        self._options = program.start.accelerate or Map(None)
        self._plugin = self._given.node("deepspeed_plugin") or self._given.node("deepspeed_plugins")
        self._fsdp = self._given.node("fsdp_plugin")
        self._read_engine()
        setup.precision = first_set(
            setup.arguments.text("mixed_precision"),
            read.value(self._options.get("mixed_precision"), read.text),
        )
        setup.asked_accumulation = setup.arguments.integer("gradient_accumulation_steps")
        if plugin := read.non_null(self._given.entry("gradient_accumulation_plugin")):
            steps = (
                plugin.node.arguments.entry("num_steps", 0)
                if isinstance(plugin.node, Instance)
                else plugin
            )
            setup.asked_accumulation = read.value(steps, read.integer)
        setup.accumulation = or_default(setup.asked_accumulation, 1)
        setup.finds_unused = Known(False)
        for handler in one_or_many(self._given.node("kwargs_handlers")):
            if not isinstance(handler, Instance):
                setup.finds_unused = read.unknown(handler)
            elif handler.name == "DistributedDataParallelKwargs":
                setup.finds_unused = finds_unused(handler.arguments)

    def _read_engine(self) -> None:
        """Determine the engine. A plugin in the code takes precedence over the launcher."""
        setup, context = self.setup, self._program.start
        if not is_none(self._plugin) and self._plugin:
            is_certain = isinstance(self._plugin, Instance)
            setup.engine = (
                Known("deepspeed", self._plugin.at) if is_certain else read.unknown(self._plugin)
            )
        elif isinstance(self._fsdp, Instance):
            plugin_options = Map(self._fsdp.at)
            for key, entry in self._fsdp.arguments.keywords.entries():
                name = str(key).removeprefix("fsdp_").replace("cls_names", "layer_cls")
                plugin_options.slots[f"fsdp_{name}"] = entry
            plugin_options.slots["distributed_type"] = Entry(self._fsdp.at, Scalar("FSDP"))
            if context.launcher is None:
                self._options = Map(None, unseen_slots(UnknownNode(None, LAUNCH_NEEDED.needs)))
                plugin_options.slots.setdefault("fsdp_version", Entry(None, Scalar(1)))
            self._options = read.overlay(self._options, plugin_options)
            setup.engine = config.engine(self._options)
        elif self._fsdp and not is_none(self._fsdp):
            setup.engine = read.unknown(self._fsdp)
        elif context.accelerate:
            setup.engine = or_default(config.engine(self._options), "ddp")
        elif context.launcher:
            setup.engine = Known("other" if context.is_one_process else "ddp", context.launcher.at)
        else:
            setup.engine = LAUNCH_NEEDED
        if isinstance(setup.engine, Unknown):
            setup.deepspeed.unseen[""] = setup.zero_stage = setup.engine
        if isinstance(setup.engine, Known) and setup.engine.value == "other":
            setup.is_distributed = Known(False)
        if isinstance(setup.engine, Known) and setup.engine.value.startswith("fsdp"):
            plugins.read_fsdp(self._options, setup, keeps_parameters=context.accelerate is not None)

    def prepare(self, model: Node, objects: list[Node]) -> None:
        """Complete the setup from the model and all the objects in the same `prepare` call."""
        self.is_prepared = self.setup.trains = True
        setup = self.setup
        optimizer = next(filter(is_optimizer, objects), None)
        others = (node for node in objects if is_not_a_model(node) and not data.is_loader(node))
        scheduler = next((node for node in others if node is not optimizer), None)
        optimizers.read_from_code(optimizer, scheduler, setup)
        if self.has_unknown_objects and isinstance(setup.code_optimizer, Absent):
            setup.code_optimizer = Unknown(
                f"the optimizer of the model created at {model.at}: accelerator.prepare() is given "
                "an object that zdoctor cannot identify"
            )
        if isinstance(setup.engine, Known) and setup.engine.value == "deepspeed":
            self._read_deepspeed(model, optimizer, scheduler)
        else:
            policies.check_wrap_classes(model, setup)

    def _read_deepspeed(self, model: Node, optimizer: Node | None, scheduler: Node | None) -> None:
        """Read the DeepSpeed config, with its `"auto"` values filled in as `prepare` does."""
        setup, program, options, given = self.setup, self._program, self._options, None
        if isinstance(self._plugin, Instance):
            options = read.overlay(options, self._plugin.arguments.keywords)
            given = read.non_null(self._plugin.arguments.entry("hf_ds_config", 0))
        tree = plugins.deepspeed_config(options, given, program.references, setup)
        tree = plugins.with_precision(tree, setup.precision)

        def entry(value: Value[object], default: object = None) -> Entry:
            if isinstance(value, Unknown):
                return Entry(None, UnknownNode(None, value.needs))
            return (
                Entry(value.at, Scalar(value.value, value.origin))
                if isinstance(value, Known)
                else Entry(None, Scalar(default))
            )

        unseen = Entry(
            None, UnknownNode(None, "the batch size, which Accelerate takes from the data loaders")
        )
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
        if (
            loaders
            or self.has_unknown_objects
            or program.may_have_used("train_micro_batch_size_per_gpu=")
        ):
            is_one = len(loaders) == 1 and isinstance(loaders[0], Known)
            size = (
                entry(loaders[0].value.batch_size)
                if is_one and isinstance(loaders[0], Known)
                else unseen
            )
            values["train_micro_batch_size_per_gpu"] = "the loader's batch size", size
        is_plain_module = isinstance(model, Instance) and all(
            n.startswith("torch.nn.") for n in model.externals
        )
        if not (
            is_plain_module
            and isinstance(model, Instance)
            and not (model.node("config") or model.method("config"))
        ):
            values.update(plugins.hidden_size_values())
        needs = (
            'an "auto" value that Accelerate takes from DummyOptim or DummyScheduler at run time'
        )
        from_dummies = Entry(None, UnknownNode(None, needs))
        for name in ("lr", "weight_decay"):
            stated = optimizer.arguments.entry(name) if isinstance(optimizer, Instance) else None
            values[f"optimizer.params.{name}"] = name, stated or from_dummies
        for name in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"):
            values[f"scheduler.params.{name}"] = name, from_dummies
        for key in (key for key in values if "." not in key):
            # The script may write a key into the plugin's config, as Accelerate's messages advise.
            if isinstance(tree, Map) and program.may_have_used(f"deepspeed_config.{key}="):
                needs = f"the value of {key}, which the script writes into deepspeed_config"
                written = Entry(None, UnknownNode(None, needs))
                tree = read.overlay(tree, Map(None, Slots([(key, written)])))
        read_config(fill_auto_values(tree, values, setup), setup, program.workspace, "json")
        setup.accumulation = or_default(setup.accumulation, 1)
