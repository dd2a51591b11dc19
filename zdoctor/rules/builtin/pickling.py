"""Rules for objects that cannot be pickled into a checkpoint or sent to spawned ranks."""

from collections.abc import Iterator

from zdoctor.model.pickle_check import HYPERPARAMETERS
from zdoctor.model.setup import SavedModule, Setup, Unpicklable
from zdoctor.model.values import Known, Unknown
from zdoctor.rules.base import Label, Violation, equals, holds, known, label, matches, present, rule

_STILL_SAVED = (
    "Removing ModelCheckpoint does not help: Lightning adds its own unless "
    "enable_checkpointing is false."
)


def _labels(found: Unpicklable) -> list[Label]:
    return [
        (found.held_at, "stored here"),
        (found.at, f"{found.what} is created here"),
        (found.holder_at, f"{found.holder.partition('.')[0]} is used here"),
    ]


@rule("error", "lightning")
def checkpoint_state_unpicklable(setup: Setup) -> Iterator[Violation | Unknown]:
    """An object that cannot be pickled is stored in the checkpoint.

    The `state_dict()` of each callback and datamodule, and anything that `on_save_checkpoint` adds,
    is pickled into every checkpoint. A lambda, a nested function or class, a generator, an open
    file or a lock in that state crashes the job at its first checkpoint, usually after a whole
    epoch. A callback may hold such an object if it leaves it out of its state. Given a live
    Lightning or Transformers trainer, zdoctor tests this by serializing each part of the
    checkpoint.
    """
    for state, needed in (
        (setup.callback_state, equals(setup.checkpoints, "full")),
        (setup.module_state, present(setup.checkpoints)),
    ):
        for item in state:
            if not holds(needed):
                break
            if isinstance(item, Unknown):
                yield item
                continue
            if known(item).holder != HYPERPARAMETERS:
                yield _state_violation(known(item), setup)


def _state_violation(found: Unpicklable, setup: Setup) -> Violation:
    return Violation(
        f"{found.path} is {found.what}, which {found.problem}. The job trains until its first "
        "checkpoint and crashes there." + f" {_STILL_SAVED}" * (setup.framework == "lightning"),
        found.fix
        or f"store only plain data in {found.holder}; the object can stay as an attribute.",
        [*_labels(found), *label(setup.checkpoints, "checkpoints are saved")],
    )


@rule("error", "lightning")
def hparams_hold_module(setup: Setup) -> Iterator[Violation | Unknown]:
    """`save_hyperparameters()` captures an `nn.Module` that the strategy makes unpicklable.

    Hyperparameters are pickled into every checkpoint. ZeRO stages 1 and 2 attach process groups to
    the trainable parameters, and stage 3 attaches hooks to every submodule, so the first checkpoint
    fails. Under FSDP it fails only if the wrap policy selects a layer inside the module, so the
    finding is a warning.

    Saving works under DDP and at stage 0, at stages 1 and 2 for a module that is frozen or has no
    parameters, and for a module that LightningCLI builds from its config.
    """
    for entry in setup.module_state:
        if isinstance(entry, Known) and entry.value.holder == HYPERPARAMETERS:
            yield _state_violation(entry.value, setup)
    if isinstance(setup.engine, Known) and setup.engine.value not in ("deepspeed", "fsdp"):
        return
    for item in setup.saved_modules:
        if not holds(present(setup.checkpoints), present(setup.engine)):
            return
        is_fsdp = known(setup.engine) == "fsdp"
        if not holds(matches(setup.fsdp_wraps_layers if is_fsdp else setup.zero_stage)):
            return
        if isinstance(item, Unknown):
            yield item
        elif violation := _module_violation(known(item), setup, is_fsdp):
            yield violation


def _module_violation(saved: SavedModule, setup: Setup, is_fsdp: bool) -> Violation | None:
    is_affected = matches(saved.trainable)
    if is_fsdp:
        condition, cause = (
            "If the wrap policy selects a layer inside it, ",
            "FSDP makes it unpicklable",
        )
    else:
        stage = known(setup.zero_stage)
        is_affected = stage == 3 or is_affected
        condition = "If it has trainable parameters, " if is_affected is not True else ""
        cause = f"ZeRO-{stage} attaches {'hooks' if stage == 3 else 'process groups'} to it"
    if is_affected is False:
        return None
    return Violation(
        f"save_hyperparameters() captures {saved.argument}, an nn.Module that is also part of the "
        f"model. {condition}{cause}, so the job trains until its first checkpoint and crashes "
        f"there with a pickling error. {_STILL_SAVED}",
        f'call save_hyperparameters(ignore=["{saved.argument}"]).',
        [
            (saved.saved_at, "saved here"),
            (saved.made_at, "the module is created here"),
            *label(setup.engine, f"the strategy is {'FSDP' if is_fsdp else 'DeepSpeed'}"),
            *label(setup.fsdp_wraps_layers, "the wrap policy"),
            *label(setup.checkpoints, "checkpoints are saved"),
        ],
        "warning" if condition else "error",
    )


@rule("error", "lightning")
def spawn_unpicklable(setup: Setup) -> Iterator[Violation | Unknown]:
    """A strategy that spawns its ranks is given an object that cannot be pickled.

    `ddp_spawn` pickles the module, the callbacks and the data to send them to each rank. An
    attribute that is harmless under `ddp`, such as a lambda, crashes the job before the first step.
    """
    for item in setup.sent_to_ranks:
        if not holds(matches(setup.spawns)):
            return
        if isinstance(item, Unknown):
            yield item
            continue
        found = known(item)
        yield Violation(
            f"{found.path} is {found.what}, which cannot be pickled, but the strategy pickles "
            f"{found.holder} to spawn its ranks. The job crashes when fit starts.",
            'use strategy="ddp", which pickles nothing, or a top-level function or class.',
            [*_labels(found), *label(setup.spawns, "the strategy spawns")],
        )
