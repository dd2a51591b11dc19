"""Rules for TRL's trainers. The combinations that they reject are in `trainer_arguments`."""

import math
from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Value, first_set, known_or
from zdoctor.rules.base import (
    Violation,
    absent,
    either,
    equals,
    holds,
    known,
    label,
    matches,
    present,
    rule,
    version_at_least,
)
from zdoctor.rules.builtin.evaluation import evaluation_strategy

# The first version in which each trainer samples groups of completions.
_GROUPS_FROM = {"trl.GRPOTrainer": "trl 0.15", "trl.RLOOTrainer": "trl 0.22"}
_Factors = dict[str, Value[int]]


@rule("error", "trl")
def generations_do_not_divide_batch(setup: Setup) -> Iterator[Violation]:
    """GRPO's or RLOO's batch is not a multiple of `num_generations`.

    A batch holds whole groups of completions. Its size depends on the number of GPUs, so a recipe
    that works on one machine can raise on another. The same holds for the evaluation batch.
    """
    since = _GROUPS_FROM.get(known_or(setup.trainer_class, ""))
    group = setup.arguments.integer("num_generations")
    if not (since and version_at_least(setup, since) and isinstance(group, Known)):
        return
    for kind, size, factors in _batches(setup, group):
        if known(size) < 2:
            continue
        # Whatever the unknown factors are, they cannot spoil a product that is already a multiple.
        if math.prod(known_or(each, 1) for each in factors.values()) % known(size) == 0:
            continue
        if holds(*map(present, factors.values())):
            total = math.prod(map(known, factors.values()))
            terms = " x ".join(f"{known(value)} {name}" for name, value in factors.items())
            fits = [str(n) for n in range(2, min(total, 64) + 1) if total % n == 0]
            yield Violation(
                f"The {kind} batch is {total} ({terms}), which is not a multiple of the "
                f"{known(size)} generations of each prompt. TRL raises a ValueError.",
                "change the batch size"
                + (f", or set num_generations to one of {', '.join(fits)}." if fits else "."),
                [
                    *label(size, "the generations"),
                    *(each for name, value in factors.items() for each in label(value, name)),
                ],
            )


def _batches(setup: Setup, group: Known[int]) -> Iterator[tuple[str, Value[int], _Factors]]:
    """Yield each batch that must hold whole groups: its name, the group's size and its factors."""
    number = setup.arguments.integer
    ranks: _Factors = {"ranks": setup.data_parallel_size}
    factors = {"per device": number("per_device_train_batch_size"), **ranks}
    if version_at_least(setup, "trl 0.17"):
        steps = first_set(number("steps_per_generation"), number("gradient_accumulation_steps"))
        factors["steps"] = steps
    if not isinstance(stated := number("generation_batch_size"), Absent):
        factors = {"generation_batch_size": stated}
    yield "generation", group, factors
    size = first_set(number("num_generations_eval"), group)
    # These versions do not check the evaluation batch.
    is_unchecked = any(
        version_at_least(setup, f"trl {first}") and not version_at_least(setup, f"trl {after}")
        for first, after in (("0.17", "0.18"), ("0.20", "0.22"))
    )
    if present(evaluation_strategy(setup)) is True and isinstance(size, Known) and not is_unchecked:
        yield "evaluation", size, {"per device": number("per_device_eval_batch_size"), **ranks}


@rule("error", "trl", until="transformers 4.53.1")
def padding_free_without_flash_attention(setup: Setup) -> Iterator[Violation]:
    """Samples are joined into one row without padding, but the attention cannot tell them apart.

    Before Transformers 4.53.1, only FlashAttention reads the boundaries from `position_ids`.
    With any other attention, each sample attends to the ones before it.
    """
    arguments, attention = setup.arguments, setup.model.attention
    joined = arguments.flag("padding_free")
    if matches(arguments.text("packing_strategy"), ("bfd", "ffd").__contains__) is True:
        joined = joined if matches(joined) is True else arguments.flag("packing")
    if (
        known_or(setup.trainer_class, "") in ("trl.SFTTrainer", "trl.DPOTrainer")
        and matches(joined) is True
        and holds(either(absent(attention), matches(attention, lambda name: "flash" not in name)))
        and holds(absent(setup.uses("_attn_implementation=", "set_attn_implementation")))
    ):
        yield Violation(
            "The samples of a batch are joined into one row, but the model does not use "
            "FlashAttention. Each sample silently attends to the unrelated ones before it.",
            'load the model with attn_implementation="flash_attention_2", or pad the samples.',
            [*label(joined, "joined here"), *label(attention, "the attention")],
        )


@rule("warning", "trl")
def model_setting_not_applied(setup: Setup) -> Iterator[Violation]:
    """A setting of TRL for the model has no effect, because the script loads the model itself.

    `use_peft` and `load_in_4bit` take effect only if the script passes them on, with
    `get_peft_config` and `get_quantization_config`. `model_init_kwargs` applies only if the trainer
    is given the model's name.
    """
    if not (isinstance(setup.trainer_class, Known) and isinstance(setup.model.name, Known)):
        return
    for action in setup.did("call", "model-config-switch"):
        field = action.details["field"]
        is_adapter = field == "use_peft"
        result: Value[object] = setup.model.adapter if is_adapter else setup.model.quantization
        if absent(result) is True:
            yield Violation(
                f"{field} is on, but the script does not apply it. "
                + ("All weights are trained." if is_adapter else "The model is not quantized."),
                "pass peft_config=get_peft_config(model_args) to the trainer."
                if is_adapter
                else "pass quantization_config=get_quantization_config(model_args) where the "
                "model is loaded.",
                [(action.at, "turned on here"), (setup.at, "the trainer")],
            )
    options = setup.arguments["model_init_kwargs"]
    ignored = [
        key
        for key in getattr(known_or(options, None), "names", ())
        if matches(setup.arguments[f"model_init_kwargs.{key}"]) is True
        and absent(setup.model.options[key]) is True
    ]
    if ignored and equals(setup.trainer_arguments["model"], "from_pretrained") is True:
        yield Violation(
            f"model_init_kwargs sets {', '.join(ignored)}, but the trainer is given a model that "
            "is already loaded, so the setting has no effect.",
            "pass these arguments to from_pretrained, or give the trainer the model's name.",
            [*label(options, "ignored"), *label(setup.trainer_arguments["model"], "the model")],
        )
