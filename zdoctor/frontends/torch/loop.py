"""Tracks what a training loop does with a model that an engine (DDP, FSDP or ZeRO) wraps."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from zdoctor.facts import facts
from zdoctor.frontends import optimizers, read
from zdoctor.frontends.program import Program
from zdoctor.frontends.torch import accumulation, data, modules
from zdoctor.frontends.torch.forward import ForwardStub
from zdoctor.frontends.torch.model_tags import FromLoader, Loaded, Output, Parameters, Wrap, taints
from zdoctor.interpreter.python.objects import Arguments, Function, Instance, Member, PackageStub
from zdoctor.interpreter.python.operators import any_number, truth, unknown
from zdoctor.interpreter.python.taint import (
    BATCH,
    DATA,
    GRADIENT,
    LOSS,
    REPEATED,
    tainted,
    taints_of,
)
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Location
from zdoctor.parsers.tree import Entry, Node, UnknownNode, is_none

_OPTIMIZER = re.compile(r"optim(?!.*sched)|Adam|SGD|Lion|Lamb(?!da)", re.IGNORECASE)
_READS_VALUES = {"all", "any", "isfinite", "isinf", "isnan", "sum"}
_PRETRAINED_ATTRIBUTES = {"config", "generate", "gradient_checkpointing_enable", "save_pretrained"}
_DDP_ATTRIBUTES = {
    *("device", "gather", "join", "join_hook", "logger", "no_sync", "process_group"),
    *("register_comm_hook", "scatter", "to_kwargs", "will_sync_module_buffers"),
}


class LoopStub(PackageStub):
    """Records forward, backward, clipping and optimizer steps as actions of the model's Setup.

    It also holds `wraps`, the list of wrapped models that all frontends share.
    """

    def __init__(self, program: Program, forward: ForwardStub) -> None:
        self._program, self._interpreter, self.forward = program, program.interpreter, forward
        self.wraps: list[Wrap] = []
        # Other stubs' functions that describe each newly wrapped model in its setup.
        self.on_wrap: list[Callable[[Node, Setup], None]] = []

    def wrap(self, setup: Setup, inner: Node, outer: Node, at: Location | None) -> Wrap:
        """Register that the engine of `setup` wraps the model `inner` as `outer`."""
        if (earlier := self.wrap_of(inner)) and earlier.setup is not setup:
            self._program.record("wrap", "again", at, [earlier.setup])
        self.wraps.append(Wrap(setup, inner, outer, at))
        self.wraps[-1].parts = set(modules.parts(inner))
        frozen = (part for part in self.wraps[-1].parts if modules.is_trained(part) is False)
        self.wraps[-1].frozen = {each for part in frozen for each in modules.parts(part)}
        modules.describe(inner, setup)
        for describe in self.on_wrap:
            describe(inner, setup)
        is_ddp = isinstance(setup.engine, Known) and setup.engine.value == "ddp"
        if is_ddp and outer is not inner:
            setup.unused_layers += self.forward.unused_layers(inner, self.forward.trace_call(inner))
        return self.wraps[-1]

    def wrap_of(self, node: Node) -> Wrap | None:
        """Return the latest Wrap in which `node` is the wrapper or the wrapped model."""
        return next((w for w in reversed(self.wraps) if node is w.outer or node is w.inner), None)

    def jumped(self, statement: Literal["break", "continue"], at: Location) -> None:
        if self._interpreter.context.guards:
            self._program.record(statement, statement, at)

    def assigned(self, owner: Node, name: str, value: Node, at: Location) -> None:
        is_trainer = any(base.endswith(".Trainer") for base in getattr(owner, "externals", ()))
        is_stop_flag = name == "should_training_stop" or (name == "should_stop" and is_trainer)
        if is_stop_flag and truth(value) is not False:
            self._program.record("call", "set-stop-flag", at, flag=name)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if name == "grad" and taints(Parameters, owner):
            self._program.record("read-gradient", "grad", at)
            return tainted(Member(owner, name, at), GRADIENT)
        wrap = self.wrap_of(owner)
        if wrap is None or owner is wrap.inner or not isinstance(inner := wrap.inner, Instance):
            return None
        is_inner_attribute = name in inner.slots or inner.method(name) is not None
        if getattr(owner, "name", "") != "DistributedDataParallel":
            # Other wrappers forward attribute lookups to the model. Methods are left unresolved,
            # so that `method` below sees the call.
            is_data = is_inner_attribute and not isinstance(inner.method(name), Function)
            return self._interpreter.attribute(inner, name, at) if is_data else None
        is_hidden = is_inner_attribute or (
            name in _PRETRAINED_ATTRIBUTES and bool(taints(Loaded, inner))
        )
        if is_hidden and _is_not_on_ddp(name):
            self._program.record("missing-attribute", name, at, [wrap.setup])
        return None

    def call(self, name: str, arguments: Arguments) -> Node | None:
        last = name.rpartition(".")[2]
        if name.startswith("torch.nn.utils.") and last.startswith("clip_grad_norm"):
            self.clip(
                "torch",
                arguments.at,
                arguments.node("max_norm", 1),
                self.setups_of(*arguments.nodes()),
            )
        elif name in (
            "torch.isnan",
            "torch.isfinite",
            "torch.isinf",
            "torch.any",
            "math.isnan",
            "math.isfinite",
        ):
            return _data_dependent(arguments.at, *arguments.nodes())
        elif last == "grad_norm" and "lightning" in name:
            self._program.record("read-gradient", last, arguments.at)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at, wrap = arguments.at, self.wrap_of(owner)
        if name == "step" and isinstance(owner, Instance):
            self._read_schedule(owner)
        if name == "step":
            for node in (owner, *arguments.positional[:1]):
                self._step(node, at)
        if wrap is None:
            if name == "backward" and LOSS in owner.taints:
                self.backward("tensor", owner, at)
            if name == "__call__":
                return self._call_layer(owner, arguments)
            if name == "item":
                return any_number(at, _data_dependent(at, owner) or owner)
            return _data_dependent(at, owner) if name in _READS_VALUES else None
        if name in ("__call__", "forward"):
            # `fully_shard` works through hooks, which only a call of the module runs.
            bypasses = owner is not wrap.outer or (name == "forward" and wrap.inner is wrap.outer)
            self._program.record(
                "forward",
                name,
                at,
                [wrap.setup],
                bypasses=bypasses,
                takes_fp32=data.FLOAT32 in taints_of(*arguments.nodes()),
            )
            output = self.forward.method(wrap.inner, "__call__", arguments)
            result = unknown(at, *arguments.nodes(), output)
            result.taints -= {data.FLOAT32}
            # The loss differs between ranks only if the batches are known to differ.
            if all(data.is_split(origin.loader) for origin in taints(FromLoader, result)):
                tainted(result, DATA)
            tainted(result, LOSS)
            return (
                result
                if self._is_detached()
                else tainted(result, Output(wrap, at if bypasses else None))
            )
        is_ddp = owner is not wrap.inner and getattr(owner, "name", "") == "DistributedDataParallel"
        if is_ddp and _is_not_on_ddp(name) and not name.startswith("_"):
            # Whatever the model is, the wrapper has no such method.
            self._program.record("missing-attribute", name, at, [wrap.setup])
        if name == "clip_grad_norm_":
            self._program.record("collective", name, at, [wrap.setup])
            self.clip("wrapper", at, arguments.node("max_norm", 0), [wrap.setup])
        elif name == "generate" and taints(Loaded, wrap.inner):
            self._program.record(
                "method", name, at, [wrap.setup], on_wrapper=owner is wrap.outer, defined_at=None
            )
        elif (
            owner is not wrap.inner
            and isinstance(wrap.inner, Instance)
            and (function := wrap.inner.method(name))
        ):
            bound = self._interpreter.attribute(wrap.inner, name, at)
            trace = self.forward.interpret(lambda: self._interpreter.call(bound, arguments))
            if trace.called or "forward" in trace.read:
                self._program.record(
                    "method", name, at, [wrap.setup], on_wrapper=True, defined_at=function.at
                )
        return None

    def _is_detached(self) -> bool:
        return not {"no_grad", "inference_mode"}.isdisjoint(self._interpreter.context.within)

    def _call_layer(self, layer: Node, arguments: Arguments) -> Node | None:
        """Taint the output of a layer that is called outside its wrapped model's forward pass."""
        wrap = next((w for w in reversed(self.wraps) if layer in w.parts), None)
        if (
            wrap is None
            or wrap.inner is wrap.outer
            or self.forward.is_interpreting
            or not modules.trainable(layer)
        ):
            return None
        if self._is_detached():
            return None
        methods = (
            frame.called_at for frame in self._interpreter.frames if frame.receiver is wrap.inner
        )
        return tainted(
            unknown(arguments.at, *arguments.nodes()),
            LOSS,
            Output(wrap, next(methods, arguments.at)),
        )

    def setups_of(self, *nodes: Node) -> list[Setup]:
        """Return the setups of the models that `nodes` derive from, or else the latest setup."""
        found = [output.wrap for output in taints(Output, *nodes)]
        found += filter(None, (self.wrap_of(p.owner) for p in taints(Parameters, *nodes)))
        return list({id(w.setup): w.setup for w in found or self.wraps[-1:]}.values())

    def clip(
        self, name: str, at: Location | None, amount: Node | None, setups: list[Setup]
    ) -> None:
        """Record gradient clipping. Lightning and Transformers take the amount from the Trainer."""
        self._program.record("clip", name, at, setups)
        for setup in setups:
            if setup.framework not in ("lightning", "transformers") and not is_none(amount):
                assert amount is not None
                setup.clip_value = read.value(Entry(at, amount), read.number)
                setup.clip_algorithm = Known("value" if name.endswith("value") else "norm")

    def backward(
        self, name: str, loss: Node, at: Location | None, setups: list[Setup] | None = None
    ) -> None:
        """Record a backward pass, and take the DataLoader that feeds it as the training loader."""
        outputs = taints(Output, loss)
        for setup in self.setups_of(loss) if setups is None else setups:
            bypasses = [output.bypassed_at for output in outputs if output.wrap.setup is setup]
            self._program.record(
                "backward",
                name,
                at,
                [setup],
                bypassed_at=bypasses[0] if bypasses and all(bypasses) else None,
                divided_at=accumulation.division_of(loss, setup),
                repeats=len(self._interpreter.context.loops) > 1 or REPEATED in loss.taints,
                uses_parameters=bool(taints(Parameters, loss)),
            )
            sources = [data.source_of(loop.source) for loop in self._interpreter.context.loops]
            loaders = [source for source in sources if data.is_loader(source)]
            candidates = loaders[-1:] or [origin.loader for origin in taints(FromLoader, loss)]
            if candidates and isinstance(setup.loader, Absent):
                setup.loader = data.describe_any(candidates, self._program)

    def _read_schedule(self, scheduler: Instance) -> None:
        """Take what steps as a plain loop's scheduler, if it was built on the optimizer."""
        given = (scheduler.given or scheduler.arguments).nodes()
        optimizer = next(filter(is_optimizer, given), None)
        if optimizer and not is_optimizer(scheduler) and "Scaler" not in scheduler.name:
            for setup in self.setups_of(optimizer):
                if setup.framework in ("torch", "fabric") and isinstance(
                    setup.code_schedule, Absent
                ):
                    setup.code_schedule = Known(scheduler.name, scheduler.at)

    def _step(self, optimizer: Node, at: Location | None) -> None:
        """Record an optimizer step, and whether the optimizer's parameters predate wrapping."""
        options = optimizer.options if isinstance(optimizer, UnknownNode) else [optimizer]
        built = [each for each in options if isinstance(each, Instance) and is_optimizer(each)]
        for taken in taints(
            Parameters, *(node for each in built for node in each.arguments.nodes())
        ):
            for wrap in self.wraps:
                if not _overlap(taken.owner, wrap):
                    continue
                if (
                    isinstance(wrap.setup.code_optimizer, Absent)
                    and wrap.setup.framework == "torch"
                ):
                    wrap.setup.code_optimizer = read.common_value(optimizer, optimizers.describe)
                is_stale = taken.created_at < wrap.created_at
                self._program.record(
                    "step",
                    "optimizer",
                    at,
                    [wrap.setup],
                    taken_at=taken.at if is_stale else None,
                    wrapped_at=wrap.at,
                )


def _is_not_on_ddp(name: str) -> bool:
    return name not in (*facts("torch")["module_attributes"], *_DDP_ATTRIBUTES)


def _data_dependent(at: Location | None, *nodes: Node) -> Node | None:
    """Return an unknown with the DATA taint if `nodes` come from a batch that differs by rank."""
    differs = all(data.is_split(origin.loader) for origin in taints(FromLoader, *nodes))
    return tainted(unknown(at, *nodes), DATA) if BATCH in taints_of(*nodes) and differs else None


def is_optimizer(node: Node) -> bool:
    return (
        isinstance(node, Instance)
        and node.is_constructed
        and any(map(_OPTIMIZER.search, node.externals))
    )


def _overlap(owner: Node, wrap: Wrap) -> bool:
    """Return whether `owner` contains the wrapped model or is a part of it."""
    if owner is wrap.outer or isinstance(owner, UnknownNode):
        return owner is wrap.outer or owner is wrap.inner
    return owner in modules.parts(wrap.inner) or wrap.inner in modules.parts(owner)
