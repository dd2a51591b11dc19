"""Whether a Trainer saves checkpoints, and what the user's hooks put into them."""

from __future__ import annotations

import glob
import os
from typing import Literal

from zdoctor.frontends import read
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.lightning.pickling import unpicklables
from zdoctor.frontends.object_specs import is_preflight
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Arguments, Instance
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Setup, Unpicklable
from zdoctor.model.values import ABSENT, Known, Unknown, Value
from zdoctor.parsers.files import folders_above
from zdoctor.parsers.tree import Map, Node, Scalar, UnknownNode, is_none

CheckpointKind = Value[Literal["full", "weights"]]


def checkpoint_kind(trainer: Instance, callbacks: list[Node]) -> CheckpointKind:
    enabled = trainer.arguments.node("enable_checkpointing") or Scalar(True)
    if truth(enabled) is None:
        return read.unknown(enabled)
    # A debugging switch that we cannot see is off in the job that matters.
    debugging = filter(None, map(trainer.arguments.node, ("fast_dev_run", "barebones")))
    if not truth(enabled) or any(map(truth, debugging)):
        return ABSENT
    savers = [callback for callback in callbacks if is_a(callback, "ModelCheckpoint")]
    if not savers:
        # Lightning adds a ModelCheckpoint of its own.
        return Known("full")
    return max(map(_saved_by, savers), key=_extent)


def _extent(saves: CheckpointKind) -> int:
    """An unknown may be a full checkpoint, so it outranks the weights alone."""
    if isinstance(saves, Known):
        return 3 if saves.value == "full" else 1
    return 2 if isinstance(saves, Unknown) else 0


def _saved_by(saver: Instance) -> CheckpointKind:
    def setting(name: str, default: object) -> Node:
        return saver.arguments.node(name) or Scalar(default)

    if truth(setting("save_top_k", 1)) is False and truth(setting("save_last", None)) is False:
        return ABSENT
    only_weights = setting("save_weights_only", False)
    if (answer := truth(only_weights)) is None:
        return read.unknown(only_weights)
    return Known("weights" if answer else "full", saver.at)


def check_saved_state(
    owner: Node, interpreter: Interpreter, *hook_arguments: Node
) -> list[Value[Unpicklable]]:
    """What is wrong in a callback's or a datamodule's `state_dict` and `on_save_checkpoint`."""
    if isinstance(owner, UnknownNode):
        hits = [
            check_saved_state(option, interpreter, *hook_arguments)
            for option in owner.options
            if option
        ]
        is_clean = owner.options and not any(hits)
        return [] if is_clean else [read.unknown(owner)]
    if not isinstance(owner, Instance) or is_preflight(owner):
        return []
    if not (lightning_class(owner) or owner.method("state_dict")) and owner.externals:
        return [Unknown(f"the source of {owner.externals[0]}, which is not among the local files")]
    found: list[Value[Unpicklable]] = []
    if state := interpreter.call_method(owner, "state_dict"):
        holder = f"{owner.name}.state_dict()"
        found += unpicklables(state, holder, holder, owner.at)
        if isinstance(state, UnknownNode) and not state.options:
            found.append(Unknown(f"what {holder} returns, at {state.at}"))
    return found + check_save_hook(owner, interpreter, *hook_arguments)


def check_save_hook(
    owner: Instance, interpreter: Interpreter, *before: Node
) -> list[Value[Unpicklable]]:
    checkpoint = Map(owner.at)
    interpreter.call_method(owner, "on_save_checkpoint", *before, checkpoint)
    return unpicklables(checkpoint, f"{owner.name}.on_save_checkpoint()", "checkpoint", owner.at)


def read_resume(call: Arguments, program: Program, setup: Setup) -> None:
    """What `ckpt_path` names, as far as its name or the disk tells."""
    entry = read.stated(call.entry("ckpt_path", 4))
    if entry is None or not isinstance(entry.node, Scalar):
        return
    name, is_strict = str(entry.node.value), is_none(call.node("weights_only"))
    program.record(
        "load-weights",
        "resume",
        entry.at,
        [setup],
        path=None,
        is_trainers=False,
        is_strict=is_strict,
    )
    folders = [program.start.working_dir, *folders_above(program.entry)]
    path = next(filter(os.path.exists, (os.path.join(folder, name) for folder in folders)), None)
    if os.path.isfile(path) if path else name.endswith((".pt", ".pth", ".bin", ".safetensors")):
        setup.traits["resumes-from-file"] = Known(name, entry.at, entry.node.at)
    elif path:
        shards = glob.glob(os.path.join(glob.escape(path), "*", "*_mp_rank_00_optim_states.pt"))
        tags = {os.path.dirname(shard) for shard in shards}
        if len(tags) == 1:
            setup.traits["resumes-from-ranks"] = Known(len(shards), entry.at, entry.node.at)
