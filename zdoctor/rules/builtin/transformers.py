"""Rules for the Transformers Trainer under DeepSpeed and FSDP."""

import math
from collections.abc import Iterator

from zdoctor.model.settings import number
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, first_set
from zdoctor.rules.autofix import values
from zdoctor.rules.autofix.base import set_value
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
)

_FLOAT_ARGUMENTS = (
    "learning_rate",
    "weight_decay",
    "adam_epsilon",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
)


@rule("error", "transformers")
def trainer_optimizer_discarded(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed the Trainer discards the optimizer in `optimizers=`, and builds its own."""
    if holds(matches(given := setup.trait("own-optimizers")), on(setup, "deepspeed")):
        yield Violation(
            "Under DeepSpeed the Trainer silently discards this optimizer, including its learning "
            "rate and parameter groups, and builds one from the training arguments.",
            "subclass the Trainer and override create_optimizer.",
            [*label(given, "discarded"), *label(setup.engine, "DeepSpeed")],
        )


@rule("error", "transformers")
def fsdp_refuses_optimizers(setup: Setup) -> Iterator[Violation]:
    """Under FSDP the Trainer rejects `optimizers=`."""
    if holds(present(given := setup.trait("own-optimizers")), on(setup, "fsdp", "fsdp2")):
        yield Violation(
            "The Trainer is given optimizers= under FSDP. It raises a RuntimeError.",
            "subclass the Trainer and override create_optimizer.",
            [*label(given, "rejected"), *label(setup.engine, "FSDP")],
        )


@rule("warning", "transformers")
def model_loaded_before_arguments(setup: Setup) -> Iterator[Violation]:
    """At ZeRO stage 3, the model is loaded before the training arguments are created.

    `from_pretrained` shards the model as it loads only if the arguments already exist.
    """
    early = setup.trait("loaded-before-arguments")
    if holds(present(early), on(setup, "deepspeed"), equals(setup.zero_stage, 3)):
        yield Violation(
            "The model is loaded before the training arguments turn ZeRO-3 on. Every rank first "
            "loads the whole model into host memory, and a large model will not fit.",
            "create the training arguments first.",
            [
                *label(early, "loaded here", "the arguments"),
                *label(setup.zero_stage, "stage 3"),
            ],
        )


@rule("error", "transformers")
def device_map_with_data_parallel(setup: Setup) -> Iterator[Violation]:
    """`device_map` spreads one copy of the model over the GPUs, and every rank does so.

    Any `device_map` is rejected at ZeRO stage 3, and an automatic one is rejected under every
    distributed engine.
    """
    device_map = setup.trait("device-map")
    is_automatic = matches(
        device_map, ("auto", "balanced", "balanced_low_0", "sequential").__contains__
    )
    is_zero3 = (
        setup.framework == "transformers"
        and on(setup, "deepspeed") is True
        and equals(setup.zero_stage, 3)
    )
    if (
        setup.trains
        and present(device_map) is True
        and holds(
            either(is_automatic, is_zero3),
            on(setup, "ddp", "fsdp", "fsdp2", "deepspeed"),
            matches(setup.is_distributed),
        )
    ):
        yield Violation(
            "The model is loaded with a device_map, but this distributed job places the model by "
            "rank. The job fails when the model is loaded or wrapped.",
            "remove device_map.",
            [*label(device_map, "the device map"), *label(setup.engine, "the engine")],
        )


@rule("error", "transformers", fixes="unsafe")
def auto_batch_size_under_zero3(setup: Setup) -> Iterator[Violation]:
    """The Trainer rejects `auto_find_batch_size` at ZeRO stage 3."""
    asked = setup.arguments.flag("auto_find_batch_size")
    if (
        setup.framework == "transformers"
        and matches(asked) is True
        and holds(equals(setup.zero_stage, 3))
    ):
        yield Violation(
            "auto_find_batch_size is on at ZeRO stage 3. The Trainer raises a ValueError.",
            "turn it off.",
            [*label(asked, "turned on here"), *label(setup.zero_stage, "stage 3")],
            autofix=set_value(asked, "auto_find_batch_size", False),
        )


@rule("error", "transformers", fixes="unsafe")
def save_only_model_refused(setup: Setup) -> Iterator[Violation]:
    """`save_only_model` is rejected with `load_best_model_at_end` under DeepSpeed and FSDP.

    The Trainer also rejects `save_only_model` with a sharded FSDP state dict.
    """
    only_model, load_best = (
        setup.arguments.flag("save_only_model"),
        setup.arguments.flag("load_best_model_at_end"),
    )
    if (
        setup.framework == "transformers"
        and matches(only_model) is True
        and holds(
            on(setup, "deepspeed", "fsdp", "fsdp2"),
            either(matches(load_best), equals(setup.fsdp_state_dict, "sharded")),
        )
    ):
        other = "load_best_model_at_end" if matches(load_best) is True else "a sharded state dict"
        yield Violation(
            f"save_only_model is combined with {other} under DeepSpeed or FSDP. The Trainer "
            "raises a ValueError.",
            "turn save_only_model off.",
            [
                *label(only_model, "turned on here"),
                *label(load_best if matches(load_best) is True else setup.fsdp_state_dict, other),
            ],
            autofix=set_value(only_model, "save_only_model", False),
        )


@rule("error", "transformers", fixes="unsafe")
def best_model_needs_matching_saves(setup: Setup) -> Iterator[Violation]:
    """`load_best_model_at_end` needs `save_strategy` and `eval_strategy` to match.

    If both are "steps", `save_steps` must also be a multiple of `eval_steps`.
    """
    arguments = setup.arguments
    load_best, save_strategy, eval_strategy = (
        arguments.flag("load_best_model_at_end"),
        arguments.text("save_strategy"),
        arguments.text("eval_strategy"),
    )
    is_translated = present(arguments["base_model"]) is True
    if not (
        setup.framework == "transformers"
        and not is_translated
        and matches(load_best) is True
        and isinstance(save_strategy, Known)
        and isinstance(eval_strategy, Known)
    ):
        return
    if save_strategy.value not in (eval_strategy.value, "best", "False"):
        yield Violation(
            f"load_best_model_at_end is on, but save_strategy is {save_strategy.value!r} and "
            f"eval_strategy is {eval_strategy.value!r}. TrainingArguments raises a ValueError.",
            "give the two strategies the same value.",
            [
                *label(load_best, "load_best_model_at_end"),
                *label(save_strategy, "saving"),
                *label(eval_strategy, "evaluating"),
            ],
            autofix=set_value(save_strategy, "save_strategy", eval_strategy.value)
            if eval_strategy.value in ("steps", "epoch")
            else None,
        )
    save_steps = arguments.number("save_steps")
    eval_steps = first_set(arguments.number("eval_steps"), arguments.number("logging_steps"))
    if (
        save_strategy.value == eval_strategy.value == "steps"
        and isinstance(save_steps, Known)
        and isinstance(eval_steps, Known)
        and min(save_steps.value, eval_steps.value) >= 1
        and save_steps.value % eval_steps.value
    ):
        yield Violation(
            f"load_best_model_at_end is on, but save_steps ({save_steps.value:g}) is not a "
            f"multiple of the evaluation interval ({eval_steps.value:g} steps). TrainingArguments "
            "raises a ValueError.",
            "make save_steps a multiple of eval_steps.",
            [
                *label(save_steps, "saving"),
                *label(eval_steps, "evaluating"),
                *label(load_best, "load_best_model_at_end"),
            ],
        )


@rule("warning", "transformers")
def resume_without_engine_state(setup: Setup) -> Iterator[Violation]:
    """A DeepSpeed job resumes, but `save_only_model` omits the state that it needs to resume.

    The finding is a warning, because the checkpoint may come from a job that saved everything.
    """
    only_model, resumes = setup.arguments.flag("save_only_model"), setup.trait("resumes")
    if matches(only_model) is True and matches(resumes) is True and holds(on(setup, "deepspeed")):
        yield Violation(
            "save_only_model leaves DeepSpeed's state out of each checkpoint. Resuming from one "
            "raises a ValueError: it can't find a valid checkpoint.",
            "turn save_only_model off.",
            [*label(only_model, "turned on here"), *label(resumes, "the job resumes")],
        )


@rule("error", "transformers")
def evaluation_needs_zero3(setup: Setup) -> Iterator[Violation]:
    """A Trainer that only evaluates rejects DeepSpeed below ZeRO stage 3."""
    for action in (
        setup.did("evaluate")[:1] if setup.framework == "transformers" and not setup.trains else ()
    ):
        if holds(on(setup, "deepspeed"), matches(setup.zero_stage, lambda stage: stage < 3)):
            yield Violation(
                f"{action.name} is called without train, at ZeRO stage {known(setup.zero_stage)}. "
                "The Trainer raises a ValueError.",
                "evaluate without DeepSpeed, or at stage 3.",
                [(action.at, "the call"), *label(setup.zero_stage, "the stage")],
            )


@rule("error", "transformers", fixes="unsafe")
def double_activation_checkpointing(setup: Setup) -> Iterator[Violation]:
    """Activation checkpointing is on in both FSDP's options and the training arguments."""
    in_trainer = first_set(
        *(setup.arguments.flag(f"{name}_checkpointing") for name in ("activation", "gradient"))
    )
    in_fsdp = setup.fsdp.flag("activation_checkpointing")
    if (
        setup.framework == "transformers"
        and matches(in_fsdp) is True
        and absent(setup.arguments["base_model"]) is True
        and holds(matches(in_trainer))
    ):
        yield Violation(
            "Activation checkpointing is on in both the FSDP config and the training arguments. "
            "The Trainer raises a ValueError.",
            "keep FSDP's activation_checkpointing, and turn gradient_checkpointing off.",
            [
                *label(in_trainer, "in the training arguments"),
                *label(in_fsdp, "in the FSDP config"),
            ],
            autofix=set_value(in_trainer, "gradient_checkpointing", False),
        )


@rule("error", "transformers", fixes="safe")
def number_read_as_text(setup: Setup) -> Iterator[Violation]:
    """PyYAML parses `1e-4` as a string, and the framework does not convert it to a number.

    This applies to `HfArgumentParser.parse_yaml_file` and to ESPnet. LightningCLI, Hydra and TRL's
    parser read it as a number.
    """
    keys = (
        _FLOAT_ARGUMENTS
        if setup.framework == "transformers"
        else [k for k in setup.arguments if k.startswith(("optim_conf.", "scheduler_conf."))]
    )
    is_used = setup.framework == "transformers" or (
        setup.framework == "espnet" and on(setup, "ddp") is True
    )
    for key in keys if is_used else ():
        value = setup.arguments[key]
        if (
            isinstance(value, Known)
            and isinstance(value.value, str)
            and (amount := number(value.value))
            and math.isfinite(amount)
        ):
            yield Violation(
                f"{key} is read as the string {value.value!r}, because YAML needs a decimal point "
                "in a number with an exponent. The job raises a TypeError when it uses the value.",
                f"write {amount:.{len(value.value.partition('e')[0].strip('0.')[1:]) or 1}e}.",
                label(value, "the value"),
                autofix=values.unquoted(value, key),
            )


@rule("warning", "transformers")
def output_folder_differs_by_rank(setup: Setup) -> Iterator[Violation]:
    """`output_dir` contains the time or a random id, which each rank computes separately.

    Under DeepSpeed and FSDP, every rank writes a part of each checkpoint.
    """
    folder = setup.trait("output-by-chance")
    if (
        present(folder) is True
        and holds(on(setup, "deepspeed", "fsdp", "fsdp2"), matches(setup.is_distributed))
        and holds(absent(setup.uses("broadcast*")))
    ):
        yield Violation(
            "Each rank computes its own output_dir. If the names differ, a checkpoint's shards "
            "are written to several folders, and the job cannot resume from it.",
            "compute the name once, in the launch script, and pass it in.",
            label(folder, "the folder"),
        )
