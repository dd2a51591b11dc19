"""Tracks state dicts, and the files that a script saves them to and loads them from."""

from __future__ import annotations

from zdoctor.frontends.program import Program
from zdoctor.frontends.torch.loop import LoopStub
from zdoctor.frontends.torch.model_tags import Weights, taints
from zdoctor.interpreter.python.objects import Arguments, Instance, Member, PackageStub
from zdoctor.interpreter.python.taint import RANK, tainted, taints_of
from zdoctor.model.values import Known, Location
from zdoctor.parsers.tree import Map, Node, UnknownNode, is_none, text_of, unseen_slots

_SAVES = {"torch.save": ("obj", "f"), "safetensors.torch.save_file": ("tensors", "filename")}
_COLLECTIVE_CHECKPOINT_CALLS = (
    "save",
    "async_save",
    "save_state_dict",
    "load",
    "get_model_state_dict",
    "get_state_dict",
)


class WeightsStub(PackageStub):
    """Records `state_dict`, `torch.save`, `torch.load` and distributed checkpoint calls."""

    def __init__(self, program: Program, loop: LoopStub) -> None:
        self._program, self._loop = program, loop
        # The files whose keys have DDP's "module." prefix, and where each was written.
        self._prefixed: dict[str, Location | None] = {}

    def call(self, name: str, arguments: Arguments) -> Node | None:
        at, last = arguments.at, name.rpartition(".")[2]
        if name in _SAVES:
            content, path = (arguments.node(key, n) for n, key in enumerate(_SAVES[name]))
            self.save(last, content, path, at)
        elif name == "torch.load":
            self.load("torch.load", arguments.node("f", 0), arguments)
        elif (
            name.startswith("torch.distributed.checkpoint")
            and last in _COLLECTIVE_CHECKPOINT_CALLS
            and is_none(arguments.node("no_dist"))
            and is_none(arguments.node("process_group"))
        ):
            wanted = [
                s
                for s in self._program.setups
                if isinstance(s.engine, Known) and s.engine.value.startswith("fsdp")
            ]
            self._program.record("joint-save", last, at, wanted if last.startswith("get") else None)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        at, wrap = arguments.at, self._loop.wrap_of(owner)
        if name == "load_from_checkpoint":
            self.load(name, arguments.node("checkpoint_path", 0), arguments)
        elif name == "load_state_dict" and getattr(owner, "name", "") != "DistributedDataParallel":
            source = next(iter(arguments.positional), None)
            is_file = isinstance(source, Instance) and source.cls.name == "torch.load"
            path = (
                text_of(source.arguments.node("f", 0))
                if isinstance(source, Instance) and is_file
                else None
            )
            if (
                path
                and path in self._prefixed
                and isinstance(owner, Instance)
                # The script may have renamed the keys in place.
                and not getattr(source, "slots", None)
                and not self._program.may_have_used("consume_prefix_in_state_dict_if_present")
            ):
                self._program.record("load-weights", "prefixed", at, saved_at=self._prefixed[path])
        if wrap is None:
            return None
        if name == "load_state_dict":
            self._program.record(
                "load-weights", "into-wrapped", at, [wrap.setup], wrapped_at=wrap.at
            )
        if name == "state_dict":
            is_fsdp = isinstance(wrap.setup.engine, Known) and wrap.setup.engine.value == "fsdp"
            if (
                is_fsdp
                and owner is wrap.outer
                and not self._program.may_have_used("LOCAL_STATE_DICT")
            ):
                self._program.record("joint-save", name, at, [wrap.setup])
            has_prefix = getattr(owner, "name", "") == "DistributedDataParallel"
            return tainted(
                Map(
                    at,
                    unseen_slots(tainted(UnknownNode(at), taint := Weights(wrap, has_prefix, at))),
                ),
                taint,
            )
        if name == "save_pretrained" and is_none(arguments.node("state_dict")):
            self._program.record(
                "save-weights", name, at, [wrap.setup], taken_at=at, per_rank=False, is_whole=True
            )
        return None

    def save(self, name: str, content: Node | None, path: Node | None, at: Location | None) -> None:
        """Record that the function `name` writes `content` to `path`."""
        held = [entry.node for _, entry in content.entries()] if isinstance(content, Map) else []
        for weights in taints(Weights, content):
            per_rank = RANK in taints_of(path)
            self._program.record(
                "save-weights",
                name,
                at,
                [weights.wrap.setup],
                taken_at=weights.at,
                per_rank=per_rank,
                is_whole=any(isinstance(n, Map) and weights in n.taints for n in (content, *held)),
            )
        if file := text_of(path):
            self._program.record("call", "write", at, path=file)
            self._prefixed.pop(file, None)
            if isinstance(content, Map) and any(
                isinstance(m, Weights) and m.has_prefix for m in content.taints
            ):
                self._prefixed[file] = at

    def load(self, name: str, path: Node | None, arguments: Arguments) -> None:
        """Record that the function `name` loads a checkpoint from `path`."""
        is_last_saved = isinstance(path, Member) and path.name in (
            "best_model_path",
            "last_model_path",
        )
        self._program.record(
            "load-weights",
            name,
            arguments.at,
            path=text_of(path),
            is_trainers=is_last_saved,
            is_strict=is_none(arguments.node("weights_only")),
        )
