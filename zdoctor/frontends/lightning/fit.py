"""One `trainer.fit(...)`: follows the hooks in Lightning's order, and describes the job."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.config import read_config
from zdoctor.frontends.lightning import checkpoints, modules, strategy
from zdoctor.frontends.lightning.arguments import ASSUMED_CLASS, check_arguments
from zdoctor.frontends.lightning.clipping import Clip, read_clipping
from zdoctor.frontends.lightning.names import is_a
from zdoctor.frontends.lightning.optimization import read_optimizers
from zdoctor.frontends.lightning.pickling import unpicklables
from zdoctor.frontends.program import Program
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Unknown, Value, convert, or_default
from zdoctor.syntax.python.objects import Arguments, Instance
from zdoctor.syntax.python.operators import unknown
from zdoctor.syntax.tree import (
    MORE,
    Entry,
    Map,
    Node,
    Opaque,
    Scalar,
    Seq,
    is_none,
    may_be_unset,
    one_or_many,
)

_PRECISION_NAMES = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
# The hooks that have certainly run by the first checkpoint, after `setup`.
_CALLBACK_HOOKS = (
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
)


class Fit:
    def __init__(
        self, program: Program, trainer: Instance, call: Arguments, clips: list[Clip]
    ) -> None:
        self._program, self._machine, self._clips = program, program.machine, clips
        self._trainer, self._given = trainer, trainer.arguments
        self._model = call.node("model", 0) or Opaque(call.at)
        self._data = call.node("datamodule", 3)
        if self._data is None or is_none(self._data) or isinstance(self._data, Opaque):
            self._data = call.node("train_dataloaders", 1) or self._data
        self._setup = Setup("lightning")

    def describe(self) -> Setup:
        setup, chosen = self._setup, self._trainer.slots["strategy"]
        setup.engine, setup.spawns = strategy.engine(chosen), strategy.spawns(chosen)
        precision = read.value(self._given.entry("precision"), str)
        setup.precision = convert(precision, lambda name: _PRECISION_NAMES.get(name, name))
        setup.data_parallel_size = self._program.workspace.world_size(self._world_size())
        check_arguments(self._trainer, setup, self._program.workspace)

        # Hooks change the objects, which a later `fit` must find as they were.
        with self._machine.heap.trial():
            callbacks = self._callbacks()
            self._read_what_is_sent(callbacks)
            self._start(callbacks)
            read_optimizers(self._hook("configure_optimizers") or self._unseen_module(), setup)
            self._read_strategy(chosen.node)
            read_clipping(self._trainer, self._model, self._machine, self._clips, setup)
            self._read_checkpoints(callbacks)
        return setup

    def _hook(self, name: str, *arguments: Node) -> Node | None:
        if isinstance(self._model, Instance):
            return self._machine.call_method(self._model, name, *arguments)
        return None

    def _unseen_module(self) -> Node:
        """Stands for the result of a hook that is not in the files that we read."""
        if not isinstance(self._model, Instance):
            return unknown(self._model.at, self._model)
        if not self._model.externals or is_a(self._model, "LightningModule"):
            return Scalar(None)
        name = self._model.externals[0]
        return Opaque(self._model.at, f"the source of {name}, which is not among the local files")

    def _world_size(self) -> Value[int]:
        entry = self._given.entry("devices")
        devices = read.value(entry, read.integer)
        if entry and isinstance(entry.node, Seq) and entry.node.exact:
            devices = Known(len(entry.node.items), entry.at)
        nodes = or_default(read.value(self._given.entry("num_nodes"), read.integer), 1)
        if stated := self._program.workspace.nodes:
            nodes = Known(stated)
        if isinstance(devices, Known) and isinstance(nodes, Known) and devices.value > 0:
            return Known(devices.value * max(nodes.value, 1), devices.at, devices.origin)
        return self._program.launch.world_size

    def _callbacks(self) -> list[Node]:
        found: list[Node] = []
        for listed in (self._trainer.node("callbacks"), self._hook("configure_callbacks")):
            found += one_or_many(listed)
            if isinstance(listed, Seq) and (more := listed.node(MORE)):
                found.append(more)
        return found

    def _read_what_is_sent(self, callbacks: list[Node]) -> None:
        for node in (self._model, self._data, *callbacks):
            if isinstance(node, Instance):
                self._setup.sent_to_ranks += unpicklables(node, node.name, node.name, node.at)
        if not isinstance(self._model, Instance):
            self._setup.sent_to_ranks.append(read.unknown(self._model))

    def _start(self, callbacks: list[Node]) -> None:
        machine, stage = self._machine, Scalar("fit")
        for node in (self._model, self._data):
            if isinstance(node, Instance):
                machine.heap.store(node.slots, "trainer", Entry(None, self._trainer))
                machine.call_method(node, "setup", stage)
        self._hook("configure_model")
        for callback in callbacks:
            if isinstance(callback, Instance):
                machine.call_method(callback, "setup", self._trainer, self._model, stage)

    def _read_strategy(self, chosen: Node) -> None:
        setup = self._setup
        if is_a(chosen, "FSDPStrategy"):
            policy = chosen.arguments.entry("auto_wrap_policy")
            if policy and not is_none(policy.node):
                setup.fsdp_wraps_layers = Known(True, policy.at)
        if isinstance(setup.engine, Known) and setup.engine.value != "deepspeed":
            return
        config: Node = unknown(chosen.at, chosen)
        if isinstance(setup.engine, Known) and isinstance(chosen, Instance):
            config = chosen.node("config") or config
            setup.ignored_arguments += strategy.ignored_arguments(chosen, config)
            given = chosen.get(strategy.GIVEN_CONFIG)
            setup.config_given_at = given.at if given else None
            config = strategy.with_precision(config, chosen, setup.precision)
        read_config(config, setup, self._program.workspace, "json")

        if stated := read.lookup(config, "gradient_accumulation_steps"):
            is_sure = isinstance(config, Map) and stated is not config.get(MORE)
            is_sure &= not may_be_unset(stated)
            setup.accumulation_in_config = (
                Known(read.data(stated.node), stated.at) if is_sure else read.unknown(stated.node)
            )
        accumulation = read.value(self._given.entry("accumulate_grad_batches"), read.integer)
        setup.accumulation = or_default(accumulation, 1)
        if isinstance(setup.micro_batch, Absent):
            setup.micro_batch = self._loader_batch_size()

    def _loader_batch_size(self) -> Value[int]:
        loader = self._data
        if isinstance(loader, Instance) and loader.method("train_dataloader"):
            loader = self._machine.call_method(loader, "train_dataloader")
        elif is_none(loader):
            loader = self._hook("train_dataloader")
        if isinstance(loader, Instance) and loader.cls.name.endswith(".DataLoader"):
            size = loader.arguments.entry("batch_size", 1)
            if size is None and is_none(loader.arguments.node("batch_sampler")):
                return Known(1, loader.at)
            if isinstance(value := read.value(size, read.integer), Known | Unknown):
                return value
        return Unknown("the batch size of the training DataLoader")

    def _read_checkpoints(self, callbacks: list[Node]) -> None:
        setup, machine = self._setup, self._machine
        setup.checkpoints = checkpoints.what_is_saved(self._trainer, callbacks)
        for callback in callbacks:
            if isinstance(callback, Instance):
                for hook in _CALLBACK_HOOKS:
                    machine.call_method(callback, hook, self._trainer, self._model)
            setup.callback_state += checkpoints.saved_state(
                callback, machine, self._trainer, self._model
            )
        if is_a(self._data, "LightningDataModule"):
            setup.module_state += checkpoints.saved_state(self._data, machine)
        if isinstance(self._model, Instance):
            setup.module_state += checkpoints.added_to_checkpoint(self._model, machine)
            setup.saved_modules += modules.saved_modules(self._model)
        elif ASSUMED_CLASS not in self._trainer.slots:
            setup.saved_modules.append(read.unknown(self._model))
