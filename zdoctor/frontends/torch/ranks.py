"""Tracks rank numbers, collectives, process group initialization and seeding."""

from __future__ import annotations

import re

from zdoctor.frontends.program import Program, count_node
from zdoctor.frontends.torch.devices import is_on_cpu
from zdoctor.interpreter.python.objects import (
    Arguments,
    Function,
    Instance,
    Member,
    PackageStub,
    root_of,
)
from zdoctor.interpreter.python.taint import (
    BATCH,
    DATA,
    LOSS,
    RANK,
    ByRank,
    Scope,
    is_first,
    rank,
    taints_of,
)
from zdoctor.model.values import Location
from zdoctor.parsers.tree import Entry, Node, Scalar, Seq, UnknownNode, is_none, text_of

_DISTRIBUTED = ("torch.distributed", "deepspeed.comm", "deepspeed.comm.comm")
_COLLECTIVES = {
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all"),
    *("all_to_all_single", "barrier", "broadcast", "broadcast_object_list", "gather"),
    *("gather_object", "monitored_barrier", "new_group", "reduce", "reduce_scatter"),
    *("reduce_scatter_tensor", "scatter", "scatter_object_list"),
}
_COLLECTIVE_METHODS = {
    *("all_gather", "all_reduce", "barrier", "broadcast", "gather", "gather_for_metrics"),
    *("pad_across_processes", "reduce", "wait_for_everyone", "consolidate_state_dict"),
}
# The classes on which the methods above are collectives. A tensor's `gather`, for one, is not.
_COMMUNICATORS = re.compile(
    r"^(accelerate|lightning|pytorch_lightning).*(Accelerator|State|Fabric|Strategy|LightningModule)$"
    r"|ZeroRedundancyOptimizer$"
)
_RANK_NAMES: dict[str, Scope] = {
    "global_rank": "global",
    "process_index": "global",
    "local_rank": "local",
    "local_process_index": "local",
}
_PER_RANK_TAINTS = {LOSS, BATCH, DATA}
_RANK_ZERO_ATTRIBUTES = {
    "is_global_zero",
    "is_main_process",
    "is_local_main_process",
    "should_save",
}
_RANK_ZERO_METHODS = {"is_world_process_zero", "is_local_process_zero"}
_RANK_ZERO_DECORATORS = ("rank_zero_only", "on_main_process", "on_local_main_process")
_SEEDS = re.compile(
    r"(^torch\.(random\.)?manual_seed|seed_everything|seed_all|set_(random_)?seeds?|set_determinism)$"
)


class RankStub(PackageStub):
    """Returns per-rank values for `get_rank()` and its equivalents, and records collectives."""

    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, program.interpreter
        self._spawned = False

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if isinstance(owner, Instance | Member) and _is_framework_object(owner):
            if name in _RANK_NAMES:
                return rank(at, _RANK_NAMES[name])
            if name in _RANK_ZERO_ATTRIBUTES:
                return is_first(at)
            if name in ("is_world_process_zero", "is_local_process_zero") and not _is_trainer(
                owner
            ):
                return is_first(at)
        return None

    def decorate(self, decorator: Node, function: Function) -> Node | None:
        if str(getattr(decorator, "name", "")).endswith(_RANK_ZERO_DECORATORS):
            function.first_rank_only_at = decorator.at
            return function
        return None

    def call(self, name: str, arguments: Arguments) -> Node | None:
        package, _, last = name.rpartition(".")
        if package in _DISTRIBUTED:
            return self._distributed(last, arguments)
        if package.startswith("accelerate.utils") and last in _COLLECTIVES:
            return self._collective(last, arguments)
        if name in ("torch.multiprocessing.spawn", "torch.multiprocessing.start_processes"):
            self._spawn(arguments)
        elif _SEEDS.search(name):
            self._seed(arguments)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at = arguments.at
        if name in _RANK_ZERO_METHODS:
            return is_first(at)
        if name == "seed_everything":
            self._seed(arguments)
        elif name in _COLLECTIVE_METHODS and _communicates(owner):
            if is_none(arguments.node("group")):
                return self._collective(name, arguments)
        elif name == "compute" and isinstance(owner, Instance):
            is_metric = any(base.startswith("torchmetrics.") for base in owner.externals)
            if is_metric and not self._program.may_have_used(
                "sync_on_compute=False", "_to_sync=False", "sync_context", "unsync"
            ):
                self._program.record("collective", f"{owner.name}.compute", at)
        return None

    def _distributed(self, name: str, arguments: Arguments) -> Node | None:
        at, program = arguments.at, self._program
        has_group = not is_none(arguments.node("group")) or _has_positional_group(name, arguments)
        if name in ("get_rank", "get_local_rank"):
            is_plain = not (has_group or self._spawned)
            return rank(at, ("global" if name == "get_rank" else "local") if is_plain else None)
        if name == "get_world_size" and not has_group:
            return count_node(program.workspace.world_size(program.start.world_size), at)
        if name == "is_available" or (name == "is_initialized" and program.setups):
            return Scalar(True, at)
        if name == "is_initialized" and any(a.kind == "init-group" for a in program.actions):
            return Scalar(True, at)
        if name == "is_initialized" and program.start.is_one_process and not self._spawned:
            return Scalar(False, at)
        if name == "init_process_group":
            given = ("rank", "store", "init_method")
            from_launcher = all(
                text_of(arguments.node(n) or Scalar("env://")) == "env://" for n in given
            )
            is_bare = from_launcher and len(arguments.positional) < 2
            program.record(
                "init-group",
                name,
                at,
                needs_launcher=is_bare and not self._spawned,
                backend=text_of(arguments.node("backend", 0)),
            )
            record_local_as_global(name, arguments.entry("rank", 4), program)
        elif name in _COLLECTIVES and not has_group:
            return self._collective(name, arguments)
        return None

    def _collective(self, name: str, arguments: Arguments) -> Node:
        on_cpu = next(filter(is_on_cpu, arguments.positional), None)
        self._program.record("collective", name, arguments.at, cpu_tensor_at=on_cpu and on_cpu.at)
        # After a collective, treat its arguments as equal on all ranks.
        for node in arguments.positional:
            node.taints -= _PER_RANK_TAINTS
        return UnknownNode(arguments.at)

    def _spawn(self, arguments: Arguments) -> None:
        self._spawned = True
        function, given = arguments.node("fn", 0), arguments.node("args", 1) or Seq(None)
        rest = given.items if isinstance(given, Seq) else []
        more = None if isinstance(given, Seq) and given.exact else UnknownNode(arguments.at)
        if function:
            self._interpreter.call(
                function, Arguments(arguments.at, [rank(arguments.at), *rest], more=more)
            )

    def _seed(self, arguments: Arguments) -> None:
        by_rank = RANK in taints_of(*arguments.nodes()) or bool(arguments.node("device_specific"))
        self._program.record("seed", "seed", arguments.at, by_rank=by_rank)


def record_local_as_global(callee: str, given: Entry | None, program: Program) -> None:
    """Record a local rank that is passed for an argument that must be the global rank."""
    if given and isinstance(given.node, ByRank) and given.node.scope == "local":
        program.record("call", "local-as-global", given.at, callee=callee)


def _has_positional_group(name: str, arguments: Arguments) -> bool:
    position = {"barrier": 0, "get_rank": 0, "get_world_size": 0, "reduce": 3, "gather": 3}
    return len(arguments.positional) > position.get(name, 2)


def _is_framework_object(owner: Node) -> bool:
    """Return whether `owner` is a framework's object or part of one, not the user's own config."""
    root = root_of(owner)
    frameworks = (
        "lightning",
        "pytorch_lightning",
        "accelerate",
        "transformers",
        "trl",
        "deepspeed",
    )
    return isinstance(root, Instance) and any(
        name.startswith(frameworks) for name in root.externals
    )


def _is_trainer(owner: Node) -> bool:
    return isinstance(owner, Instance) and any(name.endswith("Trainer") for name in owner.externals)


def _communicates(owner: Node) -> bool:
    """Return whether methods such as `gather` and `reduce` are collectives on `owner`."""
    if isinstance(owner, Member):
        return owner.name in ("accelerator", "strategy", "fabric") and _is_framework_object(owner)
    return isinstance(owner, Instance) and any(map(_COMMUNICATORS.search, owner.externals))
