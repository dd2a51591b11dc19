"""Rules for weights that are saved incompletely, and for checkpoints that fail to load."""

from collections.abc import Iterator

from zdoctor.model.autofix import Autofix, assign, autofix
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, first_set, or_default
from zdoctor.rules.autofix.base import location_of, set_in_config
from zdoctor.rules.base import (
    Violation,
    absent,
    either,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
    version_at_least,
)

SETS_STATE_DICT_TYPE = ("set_state_dict_type", "fsdp_plugin.state_dict_type=")
_GATHERS_PARAMETERS = (
    "GatheredParameters",
    "full_tensor",
    "_zero3_consolidated*",
    "get_fp32_state_dict*",
    "ds_id",
)


@rule("error", "torch")
def state_dict_holds_shards(setup: Setup) -> Iterator[Violation]:
    """A sharded model's `state_dict()` is saved as if it held the whole model.

    Under ZeRO-3, the large tensors in the state dict are empty. Under FSDP2, they are only this
    rank's shards. The job finishes normally, but the file is unusable. This is not reported if each
    rank saves its own file, or if the program gathers its parameters anywhere.
    """
    for action in setup.did("save-weights"):
        if action.details["per_rank"]:
            continue
        is_zero3 = on(setup, "deepspeed") is True and equals(setup.zero_stage, 3)
        # merge-under-zero3 reports the cause of that.
        if is_zero3 is True and setup.did("call", "merge-adapter"):
            continue
        if holds(
            matches(setup.is_distributed),
            either(is_zero3, on(setup, "fsdp2")),
            absent(setup.uses(*_GATHERS_PARAMETERS)),
        ):
            what, fix = (
                (
                    "empty tensors for all large weights",
                    "call the engine's or trainer's save method on every rank: save_16bit_model, "
                    "save_checkpoint or save_model.",
                )
                if is_zero3
                else (
                    "only one rank's shards",
                    "gather the weights first, on every rank: get_model_state_dict(model, "
                    "options=StateDictOptions(full_state_dict=True)).",
                )
            )
            yield Violation(
                f"The model's parameters are sharded, so this file contains {what}. Saving "
                "succeeds, and the problem shows only when the file is loaded.",
                fix,
                [
                    (action.at, "saved here"),
                    (action.details["taken_at"], "the state dict is taken here"),
                    *label(
                        setup.zero_stage if is_zero3 else setup.engine,
                        "the setting that shards the model",
                    ),
                ],
                # ZeRO-3 keeps small tensors whole, so an adapter or a selection may be complete.
                "error"
                if action.details["is_whole"] and absent(setup.model.adapter) is True
                else "warning",
            )


def _gathers_on_save(setup: Setup) -> Value[bool]:
    """Return whether ZeRO-3 gathers the weights on save, under any of that key's three names."""
    names = ("stage3_gather_16bit", "gather_16bit", "stage3_gather_fp16")
    keys = (f"zero_optimization.{name}_weights_on_model_save" for name in names)
    return or_default(first_set(*map(setup.deepspeed.flag, keys)), False)


def _enable_gathering(setup: Setup) -> Autofix | None:
    """Return an autofix that sets the existing gather key to true, or else adds the key."""
    stated = assign(location_of(_gathers_on_save(setup)), "weights_on_model_save", True)
    return autofix("gather the weights on saving", stated) or set_in_config(
        setup, "zero_optimization.stage3_gather_16bit_weights_on_model_save", True
    )


@rule("error", "deepspeed", fixes="unsafe")
def zero3_weights_not_gathered(setup: Setup) -> Iterator[Violation]:
    """A ZeRO-3 model is saved as one file, but DeepSpeed is not configured to gather its weights.

    Without `stage3_gather_16bit_weights_on_model_save`, DeepSpeed's `save_16bit_model` writes
    nothing, and Accelerate's `get_state_dict` raises. The Trainer's `save_model` writes a sharded
    checkpoint instead of a weights file, which is reported as a warning.
    """
    for action in setup.did("joint-save", "save_16bit_model", "save_model", "get_state_dict"):
        # A script that tests the result of save_16bit_model has its own fallback. An adapter's
        # weights are gathered regardless of the config.
        if not action.details.get("is_tested") and holds(
            absent(setup.model.adapter),
            on(setup, "deepspeed"),
            equals(setup.zero_stage, 3),
            equals(_gathers_on_save(setup), False),
        ):
            effect = {
                "transformers": "writes shards but no weights file",
                "accelerate": "raises a ValueError",
            }
            yield Violation(
                "stage3_gather_16bit_weights_on_model_save is off at ZeRO stage 3, so after "
                f"training, {action.name} "
                f"{effect.get(setup.framework or '', 'writes nothing and returns False')}.",
                'set "stage3_gather_16bit_weights_on_model_save": true in zero_optimization.',
                [
                    (action.at, "the call"),
                    *label(_gathers_on_save(setup), "the setting that turns gathering off"),
                    *label(setup.zero_stage, "ZeRO stage 3"),
                ],
                "warning" if setup.framework == "transformers" else "error",
                autofix=_enable_gathering(setup),
            )


@rule("error", "transformers")
def sharded_state_dict_saves_nothing(setup: Setup) -> Iterator[Violation]:
    """The Trainer's `save_model` writes nothing when the FSDP state dict type is sharded.

    Accelerate defaults to a sharded state dict under FSDP2, so this also happens when no type is
    set.
    """
    for action in (
        setup.did("joint-save", "save_model") if setup.framework == "transformers" else ()
    ):
        if holds(
            equals(setup.fsdp_state_dict, "sharded"),
            absent(setup.uses(*SETS_STATE_DICT_TYPE)),
        ):
            yield Violation(
                "The FSDP state dict type is sharded, so save_model writes nothing. The job ends "
                "without saving its final model.",
                "call "
                'trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT") '
                "before save_model.",
                [
                    (action.at, "the call"),
                    *label(setup.fsdp_state_dict, "the state dict type"),
                    *label(setup.engine, "the engine is FSDP"),
                ],
            )


@rule("error", "lightning")
def checkpoint_is_a_folder(setup: Setup) -> Iterator[Violation]:
    """A DeepSpeed or sharded FSDP checkpoint is opened as a file, but is a directory of shards."""
    saved = {action.details.get("path") for action in setup.did("joint-save")} - {None}
    for action in (
        setup.did("load-weights", "load_from_checkpoint", "torch.load")
        if setup.framework in ("lightning", "fabric")
        else ()
    ):
        if (action.details["is_trainers"] or action.details["path"] in saved) and holds(
            either(on(setup, "deepspeed"), equals(setup.fsdp_state_dict, "sharded"))
        ):
            is_zero = on(setup, "deepspeed") is True
            yield Violation(
                f"This strategy saves each checkpoint as a directory, but {action.name} opens it "
                "as a file. The call raises an IsADirectoryError after training.",
                "merge the shards first, with "
                + (
                    "lightning.pytorch.utilities.deepspeed.convert_zero_checkpoint_to_fp32_state_dict."
                    if is_zero
                    else "python -m lightning.pytorch.utilities.consolidate_checkpoint."
                ),
                [(action.at, "opened here"), *label(setup.engine, "the strategy")],
            )


@rule("error", "lightning")
def resume_from_plain_file(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, Lightning's `ckpt_path` is a single file, not a checkpoint directory.

    DeepSpeed can resume only from a checkpoint directory that it wrote itself.
    """
    file = setup.trait("resumes-from-file")
    loads_weights = equals(setup.zero_stage, 3) is True and matches(
        setup.strategy_arguments["load_full_weights"]
    )
    if holds(present(file), on(setup, "deepspeed")) and not loads_weights:
        yield Violation(
            f"{known(file)} is a single file, but DeepSpeed resumes only from its own checkpoint "
            "directories. Lightning raises when fit starts.",
            "load the weights into the model before fit, and remove ckpt_path.",
            [*label(file, "the checkpoint"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning")
def resume_on_other_world_size(setup: Setup) -> Iterator[Violation]:
    """A ZeRO checkpoint is resumed with a different number of ranks than it was saved with.

    zdoctor counts the optimizer shards on disk, so this is checked only if the checkpoint exists on
    the machine where the check runs.
    """
    saved, ranks = setup.trait("resumes-from-ranks"), setup.data_parallel_size
    if (
        holds(present(saved), matches(setup.zero_stage))
        and holds(matches(ranks, lambda count: count != known(saved)))
        and not matches(setup.deepspeed["checkpoint.load_universal"])
    ):
        yield Violation(
            f"The checkpoint's optimizer state was saved by {known(saved)} ranks, but this job "
            f"has {known(ranks)}. DeepSpeed rejects the checkpoint.",
            f"resume on {known(saved)} GPUs, or convert the checkpoint with "
            "deepspeed.checkpoint.ds_to_universal.",
            [*label(saved, "the checkpoint"), *label(ranks, "the job's number of ranks")],
        )


@rule("warning", "lightning", since="lightning 2.6")
def hyperparameter_blocks_loading(setup: Setup) -> Iterator[Violation]:
    """A saved hyperparameter is a Python object, so the checkpoint fails to load.

    With torch 2.6 and later, Lightning loads checkpoints with `weights_only=True`, which rejects
    even a `Path`. Saving succeeds, so the error first appears on resume. This is reported where the
    script loads a checkpoint without `weights_only=False`.
    """
    value = setup.trait("hyperparameter-object")
    loads = (
        [
            a
            for a in setup.did("load-weights", "resume", "load_from_checkpoint")
            + setup.did("evaluate")
            if a.details["is_strict"] and a.details.get("loads", True)
        ]
        if isinstance(value, Known)
        else []
    )
    if (
        loads
        and on(setup, "ddp", "other") is True
        and version_at_least(setup, "torch 2.6")
        and holds(absent(setup.uses("*safe_globals")))
    ):
        yield Violation(
            f"The hyperparameter {known(value)} is an object, not plain data. Saving the "
            "checkpoint succeeds, but loading it raises an UnpicklingError.",
            f'pass plain values, or call save_hyperparameters(ignore=["{known(value)}"]).',
            [
                *label(value, "saved here", "the object comes from here"),
                (loads[0].at, "loaded here"),
            ],
        )


@rule("error", "torch")
def wrapper_prefix_in_checkpoint(setup: Setup) -> Iterator[Violation]:
    """A state dict that was saved from the DDP wrapper is loaded into an unwrapped model.

    The wrapper's keys start with `module.`, and the model's do not. Loading raises, or silently
    loads nothing with `strict=False`.
    """
    for action in setup.did("load-weights", "prefixed"):
        yield Violation(
            'This file holds the state dict of the DDP wrapper, whose keys start with "module.". '
            "Loading it into an unwrapped model raises, or loads nothing with strict=False.",
            "save model.module.state_dict() instead.",
            [(action.at, "loaded here"), (action.details["saved_at"], "saved here")],
        )
