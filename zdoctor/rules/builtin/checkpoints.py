"""Weights that are saved incompletely, and checkpoints that cannot be loaded as they are."""

from collections.abc import Iterator

from zdoctor.model.autofix import Autofix, assign, autofix
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Value, first_set, or_default
from zdoctor.rules.autofix.base import in_config, place
from zdoctor.rules.base import (
    Violation,
    either,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    released,
    rule,
)

# Adapters are gathered anyway, and a script that looks at the result has its own way out.
_IS_HANDLED = r"(?i)lora|peft|(if|not|=) [\w.]+\.save_16bit_model"
_GATHERS = r"GatheredParameters|full_tensor|zero3_consolidated|get_fp32_state_dict|ds_id"


@rule("error", "torch")
def state_dict_holds_shards(setup: Setup) -> Iterator[Violation]:
    """A sharded model's `state_dict()` is saved as if it were the whole model.

    Under ZeRO-3 the large weights in it are empty; under FSDP2 they are this rank's shards. The
    job ends well, and the file is useless. A file for each rank is not reported, nor is a program
    that gathers its parameters anywhere.
    """
    for action in setup.did("save-weights"):
        if action.details["per_rank"] or setup.mentions(_GATHERS):
            continue
        is_zero3 = on(setup, "deepspeed") is True and equals(setup.zero_stage, 3)
        if holds(matches(setup.is_distributed), either(is_zero3, on(setup, "fsdp2"))):
            what, fix = (
                (
                    "empty tensors for all large weights",
                    "save through the engine or the trainer, on every rank: save_16bit_model, "
                    "save_checkpoint or save_model.",
                )
                if is_zero3
                else (
                    "only one rank's shards",
                    "gather first, on every rank: get_model_state_dict(model, "
                    "options=StateDictOptions(full_state_dict=True)).",
                )
            )
            yield Violation(
                f"The model's parameters are sharded, so this file gets {what}. Nothing fails "
                "until it is loaded.",
                fix,
                [
                    (action.at, "saved here"),
                    (action.details["taken_at"], "the state dict"),
                    *label(setup.zero_stage if is_zero3 else setup.engine, "the sharding"),
                ],
                "warning" if setup.mentions("(?i)lora|peft") else "error",
            )


def _gathers(setup: Setup) -> Value[bool]:
    names = ("stage3_gather_16bit", "gather_16bit", "stage3_gather_fp16")
    keys = (f"zero_optimization.{name}_weights_on_model_save" for name in names)
    return or_default(first_set(*map(setup.deepspeed.flag, keys)), False)


def _gathering(setup: Setup) -> Autofix | None:
    stated = assign(place(_gathers(setup)), "weights_on_model_save", True)
    return autofix("gather the weights on saving", stated) or in_config(
        setup, "zero_optimization.stage3_gather_16bit_weights_on_model_save", True
    )


@rule("error", "deepspeed", fixes="unsafe")
def zero3_weights_not_gathered(setup: Setup) -> Iterator[Violation]:
    """At stage 3 the model is to be saved as one file, but gathering it is switched off.

    `save_16bit_model` then writes nothing. The Trainer's `save_model` writes shards in the place
    of the weights, which is a warning. Accelerate's `get_state_dict` raises.
    """
    for action in setup.did("joint-save", "save_16bit_model", "save_model", "get_state_dict"):
        if not setup.mentions(_IS_HANDLED) and holds(
            on(setup, "deepspeed"), equals(setup.zero_stage, 3), equals(_gathers(setup), False)
        ):
            effect = {
                "transformers": "writes shards but no weights file",
                "accelerate": "raises a ValueError",
            }
            yield Violation(
                f"At stage 3, without stage3_gather_16bit_weights_on_model_save, {action.name} "
                f"{effect.get(setup.framework or '', 'writes nothing and only returns False')}, "
                "after all the training.",
                'set "stage3_gather_16bit_weights_on_model_save": true in zero_optimization.',
                [
                    (action.at, "the call"),
                    *label(_gathers(setup), "switched off"),
                    *label(setup.zero_stage, "stage 3"),
                ],
                "warning" if setup.framework == "transformers" else "error",
                autofix=_gathering(setup),
            )


@rule("error", "transformers")
def sharded_state_dict_saves_nothing(setup: Setup) -> Iterator[Violation]:
    """With a sharded FSDP state dict, the Trainer's `save_model` writes nothing.

    Sharded is what Accelerate picks for FSDP2 when no type is named.
    """
    for action in (
        setup.did("joint-save", "save_model") if setup.framework == "transformers" else ()
    ):
        if not setup.mentions("set_state_dict_type") and holds(
            equals(setup.fsdp_state_dict, "sharded")
        ):
            yield Violation(
                "The FSDP state dict is sharded, and for that save_model does nothing at all. "
                "The job ends without its final model.",
                "call "
                'trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT") '
                "before it.",
                [
                    (action.at, "the call"),
                    *label(setup.fsdp_state_dict, "sharded"),
                    *label(setup.engine, "FSDP"),
                ],
            )


@rule("error", "lightning")
def checkpoint_is_a_folder(setup: Setup) -> Iterator[Violation]:
    """A DeepSpeed or sharded FSDP checkpoint is opened as a file, but it is a folder of shards."""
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
                f"This strategy's checkpoint is a folder, and {action.name} opens it as a "
                "file. It raises an IsADirectoryError after the training.",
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
    """Under DeepSpeed, `ckpt_path` must be one of DeepSpeed's checkpoint folders."""
    file = setup.trait("resumes-from-file")
    loads_weights = equals(setup.zero_stage, 3) is True and matches(
        setup.strategy_arguments["load_full_weights"]
    )
    if holds(present(file), on(setup, "deepspeed")) and not loads_weights:
        yield Violation(
            f"{known(file)} is a single file, and DeepSpeed resumes only from its own folders. "
            "Lightning raises as fit starts.",
            "load the weights into the model before fit, and drop ckpt_path.",
            [*label(file, "the checkpoint"), *label(setup.engine, "the strategy is DeepSpeed")],
        )


@rule("error", "lightning")
def resume_on_other_world_size(setup: Setup) -> Iterator[Violation]:
    """A ZeRO checkpoint is resumed on another number of ranks than it was saved from.

    The shards are counted on disk, so the checkpoint must be where the check runs.
    """
    saved, ranks = setup.trait("resumes-from-ranks"), setup.data_parallel_size
    if (
        holds(present(saved), matches(setup.zero_stage))
        and holds(matches(ranks, lambda count: count != known(saved)))
        and not matches(setup.deepspeed["checkpoint.load_universal"])
    ):
        yield Violation(
            f"The checkpoint has the optimizer's state in {known(saved)} shards, and the job has "
            f"{known(ranks)} ranks. DeepSpeed refuses to load it.",
            f"resume on {known(saved)} GPUs, or convert it with "
            "deepspeed.checkpoint.ds_to_universal.",
            [*label(saved, "the checkpoint"), *label(ranks, "the ranks")],
        )


@rule("warning", "lightning", since="lightning 2.6")
def hyperparameter_blocks_loading(setup: Setup) -> Iterator[Violation]:
    """An object among the hyperparameters makes the checkpoint fail to load.

    With torch 2.6 and later, Lightning loads checkpoints as weights only, which refuses even a
    `Path`. Saving works, so the fault shows at the first resume. It is reported where the script
    loads a checkpoint without `weights_only=False`.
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
        and released(setup, "torch 2.6")
        and not setup.mentions("safe_globals")
    ):
        yield Violation(
            f"The hyperparameter {known(value)} is an object, not plain data. The checkpoint "
            "saves well, and loading it raises an UnpicklingError.",
            f'pass plain values, or call save_hyperparameters(ignore=["{known(value)}"]).',
            [*label(value, "saved here"), (loads[0].at, "loaded here")],
        )


@rule("error", "torch")
def wrapper_prefix_in_checkpoint(setup: Setup) -> Iterator[Violation]:
    """The DDP wrapper's state dict is loaded into a bare model, whose keys lack `module.`."""
    for action in setup.did("load-weights", "prefixed"):
        yield Violation(
            'This file holds the state dict of the DDP wrapper, whose keys start with "module.". '
            "A bare model refuses them, or with strict=False loads nothing.",
            "save model.module.state_dict().",
            [(action.at, "loaded here"), (action.details["saved_at"], "saved here")],
        )
