"""Reads whether a Trainer saves checkpoints, what hooks add to them, and what it resumes from."""

from __future__ import annotations

import os
from typing import Literal

from zdoctor.frontends import read
from zdoctor.frontends.deepspeed.checkpoints import count_ranks, find_checkpoint
from zdoctor.frontends.lightning.names import is_a, lightning_class
from zdoctor.frontends.lightning.pickling import unpicklables
from zdoctor.frontends.object_specs import is_preflight
from zdoctor.frontends.program import Program
from zdoctor.interpreter.python.interpreter import Interpreter
from zdoctor.interpreter.python.objects import Arguments, Instance
from zdoctor.interpreter.python.operators import truth
from zdoctor.model.setup import Setup, Unpicklable
from zdoctor.model.spec import SaveSpec
from zdoctor.model.values import (
    ABSENT,
    Absent,
    Known,
    Unknown,
    Value,
    convert,
    first_set,
    known_or,
    or_default,
)
from zdoctor.parsers.tree import Map, Node, Scalar, UnknownNode, is_none

CheckpointKind = Value[Literal["full", "weights"]]
_USE_PREFLIGHT = "zdoctor's Preflight callback can check the saved state at run time"


def checkpoint_kind(trainer: Instance, callbacks: list[Node]) -> CheckpointKind:
    """Return the fullest kind of checkpoint that the Trainer saves, or ABSENT if it saves none."""
    enabled = trainer.arguments.node("enable_checkpointing") or Scalar(True)
    if truth(enabled) is None:
        return read.unknown(enabled)
    # A debugging flag whose value is unknown is assumed to be off in the real job.
    debugging = filter(None, map(trainer.arguments.node, ("fast_dev_run", "barebones")))
    if not truth(enabled) or any(map(truth, debugging)):
        return ABSENT
    savers = [callback for callback in callbacks if is_a(callback, "ModelCheckpoint")]
    if not savers:
        # Lightning adds a default ModelCheckpoint.
        return Known("full")
    return max(map(_saved_by, savers), key=_extent)


def saving(trainer: Instance, callbacks: list[Node], kind: CheckpointKind) -> SaveSpec:
    """Return when and where the first ModelCheckpoint saves. `kind` is from `checkpoint_kind`."""
    if not isinstance(kind, Known):
        return SaveSpec(kind if isinstance(kind, Unknown) else Known("no"))
    savers = [each for each in callbacks if is_a(each, "ModelCheckpoint")]
    if not savers and (unseen := [each for each in callbacks if isinstance(each, UnknownNode)]):
        return SaveSpec(*[read.unknown(unseen[0])] * len(SaveSpec._fields))
    saver = next((each for each in savers if not isinstance(_saved_by(each), Absent)), None)
    given = read.settings(saver.arguments.keywords if saver else None)
    steps, top_k = given.number("every_n_train_steps"), given.integer("save_top_k")
    strategy: Value[str] = Known("epoch")
    interval = or_default(given.number("every_n_epochs"), 1.0)
    if not isinstance(steps, Absent):
        strategy, interval = convert(steps, lambda _: "steps"), steps
    elif not isinstance(given["train_time_interval"], Absent):
        strategy, interval = convert(given["train_time_interval"], lambda _: "time"), ABSENT
    root = read.value(trainer.arguments.entry("default_root_dir"), read.text)
    return SaveSpec(
        strategy,
        interval,
        ABSENT if known_or(top_k, 1) == -1 else or_default(top_k, 1),
        convert(kind, "weights".__eq__),
        first_set(given.text("dirpath"), root),
    )


def _extent(saves: CheckpointKind) -> int:
    """Rank a checkpoint kind. An unknown one may be full, so it outranks "weights"."""
    if isinstance(saves, Known):
        return 3 if saves.value == "full" else 1
    return 2 if isinstance(saves, Unknown) else 0


def _saved_by(saver: Instance) -> CheckpointKind:
    """Return the kind of checkpoint that one ModelCheckpoint saves."""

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
    """Return the unpicklable values that a callback or a datamodule puts into a checkpoint.

    Interprets the owner's `state_dict` and `on_save_checkpoint`. `hook_arguments` are passed to the
    latter ahead of the checkpoint.
    """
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
        needs = f"the source of {owner.externals[0]}, which is not among the local files"
        return [Unknown(f"{needs}; {_USE_PREFLIGHT}")]
    found: list[Value[Unpicklable]] = []
    if state := interpreter.call_method(owner, "state_dict"):
        holder = f"{owner.name}.state_dict()"
        found += unpicklables(state, holder, holder, owner.at)
        if isinstance(state, UnknownNode) and not state.options:
            needs = f"the value that {holder} returns at {state.at}"
            found.append(Unknown(f"{needs}; {_USE_PREFLIGHT}"))
    return found + check_save_hook(owner, interpreter, *hook_arguments)


def check_save_hook(
    owner: Instance, interpreter: Interpreter, *before: Node
) -> list[Value[Unpicklable]]:
    """Return the unpicklable values that the owner's `on_save_checkpoint` adds to a checkpoint."""
    checkpoint = Map(owner.at)
    interpreter.call_method(owner, "on_save_checkpoint", *before, checkpoint)
    return unpicklables(checkpoint, f"{owner.name}.on_save_checkpoint()", "checkpoint", owner.at)


def read_resume(call: Arguments, program: Program, setup: Setup) -> None:
    """Record what `fit(ckpt_path=...)` resumes from: a single file, or a folder of ZeRO shards.

    The path is inspected if it exists on this machine. Otherwise only its suffix is used.
    """
    entry = read.non_null(call.entry("ckpt_path", 4))
    # `path if path.exists() else None` resumes on every run but the first.
    is_given = entry and (isinstance(entry.node, Scalar) or getattr(entry.node, "options", None))
    if entry is None or not is_given:
        return
    is_strict = is_none(call.node("weights_only"))
    program.record(
        "load-weights",
        "resume",
        entry.at,
        [setup],
        path=None,
        is_trainers=False,
        is_strict=is_strict,
    )
    if not isinstance(entry.node, Scalar):
        return
    path = find_checkpoint(name := str(entry.node.value), program)
    if os.path.isfile(path) if path else name.endswith((".pt", ".pth", ".bin", ".safetensors")):
        setup.traits["resumes-from-file"] = Known(name, entry.at, entry.node.at)
    elif path:
        count_ranks(path, entry, setup)
