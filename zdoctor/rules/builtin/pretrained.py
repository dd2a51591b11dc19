"""Rules on a pretrained model's attention, quantization, padding and generation config."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Unknown, Value, known_or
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

_ATTENTIONS = (
    *("eager", "sdpa", "flex_attention"),
    *("flash_attention_2", "flash_attention_3", "flash_attention_4"),
)
_FROZEN_METHODS = ("4bit", "8bit", "gptq", "awq")
_MASKS_PADDING_BY_ID = (
    "transformers.DataCollatorForLanguageModeling",
    "trl.DataCollatorForCompletionOnlyLM",
)
# The settings that only sampling uses, each with the value at which it has no effect.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "typical_p": 1.0, "top_k": 50, "min_p": None}
_OWN_SAVING = ("save_model", "_save", "_save_checkpoint")


@rule("error", "transformers")
def attention_not_available(setup: Setup) -> Iterator[Violation | Unknown]:
    """`attn_implementation` is misspelled, or asks for FlashAttention, which is not installed.

    Packages are looked up only if the job is checked against the installed Transformers, and its
    launch script selects no other environment. If the `kernels` package can download a replacement,
    the finding is a note.
    """
    attention, package = setup.model.attention, setup.model.attention_package
    if not isinstance(attention, Known):
        return
    name, labels = attention.value, label(attention, "the attention")
    # A name with a slash is a kernel on the Hub.
    if name not in _ATTENTIONS and not {"/", "|"} & set(name) and "paged" not in name:
        if holds(absent(setup.uses("AttentionInterface*", "ALL_ATTENTION_FUNCTIONS"))):
            meant = "flash_attention_2" if name.startswith("f") else nearest(name, _ATTENTIONS)
            yield Violation(
                f"attn_implementation is {name!r}, which Transformers does not know. "
                "from_pretrained raises a ValueError.",
                f"did you mean {meant}?" if meant else f"use one of {', '.join(_ATTENTIONS)}.",
                labels,
            )
    elif isinstance(package, Unknown):
        yield package
    elif name in ("flash_attention_2", "flash_attention_3") and (
        isinstance(package, Absent) or equals(package, "kernels")
    ):
        is_missing = isinstance(package, Absent)
        yield Violation(
            f"attn_implementation is {name}, but FlashAttention is not installed here. "
            + (
                "from_pretrained raises an ImportError."
                if is_missing
                else "Transformers downloads a kernel instead, and raises an ImportError on a "
                "node that has neither the network nor a cached copy."
            ),
            'install flash-attn in the job\'s environment, or use "sdpa".',
            labels,
            "warning" if is_missing else "note",
        )


@rule("error", "peft")
def quantized_model_without_adapter(setup: Setup) -> Iterator[Violation]:
    """The Trainer is given a quantized model that has no adapter, and so nothing to train."""
    model = setup.model
    if (
        isinstance(setup.trainer_class, Known)
        and matches(model.quantization, _FROZEN_METHODS.__contains__) is True
        and holds(absent(model.adapter))
    ):
        yield Violation(
            f"The model is quantized ({known(model.quantization)}) and has no adapter. The Trainer "
            "raises a ValueError: it cannot fine-tune a purely quantized model.",
            "attach a LoRA adapter, with get_peft_model or TRL's peft_config, or load the model "
            "without quantization.",
            [*label(model.quantization, "quantized here"), (setup.at, "the Trainer")],
        )


@rule("error", "peft")
def quantized_weights_not_sharded(setup: Setup) -> Iterator[Violation]:
    """FSDP cannot shard weights that bitsandbytes stores as integers.

    For QLoRA, `bnb_4bit_quant_storage` must be the floating-point dtype of the other weights.
    Otherwise FSDP1 raises, and FSDP2 leaves the whole quantized model on every GPU, which is a
    warning. Both raise for 8-bit weights. ZeRO-3 accepts either storage.
    """
    model = setup.model
    storage, bits = model.quantization_storage, known_or(model.quantization, "")
    is_integer = bits == "8bit" or matches(storage, lambda name: "float" not in name)
    differs = isinstance(storage, Known) and isinstance(model.dtype, Known)
    differs = differs and known(storage) != known(model.dtype)
    if not (
        bits in ("4bit", "8bit")
        and setup.trains
        and holds(either(is_integer, differs), on(setup, "fsdp", "fsdp2"))
        and holds(matches(setup.is_distributed), absent(setup.fsdp["ignored_modules"]))
        and holds(absent(setup.uses("ignored_modules=", "ignored_states=", "ignored_params=")))
    ):
        return
    is_fsdp1 = on(setup, "fsdp") is True
    if bits == "8bit":
        problem = "The weights are quantized to 8 bits, which FSDP cannot shard. It raises."
    elif is_integer is True:
        problem = f"The 4-bit weights are stored as {known(storage)}, which FSDP cannot shard. " + (
            'It raises "Cannot flatten integer dtype tensors".'
            if is_fsdp1
            else "At best, every GPU holds the whole quantized model."
        )
    elif is_fsdp1 and holds(absent(setup.uses("data="))):
        problem = (
            f"The 4-bit weights are stored as {known(storage)}, but the other weights are "
            f'{known(model.dtype)}. FSDP raises "Must flatten tensors with uniform dtype".'
        )
    else:
        return
    yield Violation(
        problem,
        "quantize to 4 bits, and give bnb_4bit_quant_storage and the model's dtype the same value, "
        "such as torch.bfloat16.",
        [
            *label(storage, "the storage"),
            *label(model.quantization, "quantized here"),
            *(label(model.dtype, "the other weights") if is_integer is not True else []),
            *label(setup.engine, "FSDP"),
        ],
        "error" if is_fsdp1 or bits == "8bit" else "warning",
    )


@rule("error", "transformers")
def embeddings_not_resized(setup: Setup) -> Iterator[Violation]:
    """Tokens are added to the tokenizer, and the model has no embeddings for them.

    The tokenizer's size comes from its `tokenizer.json` and the model's from its `config.json`,
    since many models have spare rows.
    """
    model, rows = setup.model, setup.model.config.integer("vocab_size")
    if not (isinstance(rows, Known) and absent(model.embeddings_resized) is True):
        return
    # With this argument, TRL resizes the embeddings itself.
    if present(setup.arguments["chat_template_path"]) is True:
        return
    tokens = setup.data.count_tokens()
    if holds(matches(tokens, lambda count: count > rows.value)) and holds(
        absent(setup.uses("resize_token_embeddings", "set_input_embeddings", "vocab_size="))
    ):
        yield Violation(
            f"The tokenizer now has {known(tokens)} tokens, but the model has {rows.value} "
            "embeddings. The first batch with a new token raises an IndexError, or a device-side "
            "assert on a GPU.",
            "call model.resize_token_embeddings(len(tokenizer)), or pad with an existing token.",
            [*label(tokens, "added here"), *label(model.name, "the model")],
        )


@rule("warning", "transformers")
def padding_masks_end_of_text(setup: Setup) -> Iterator[Violation]:
    """The padding token is the end-of-text token, and the collator masks padding by its id.

    Transformers' `DataCollatorForLanguageModeling` sets the label of every padding id to -100, so
    the real end-of-text tokens are never trained, and the model does not learn to stop.
    `SFTTrainer` used that collator by default until TRL 0.16.1, unless it packed the samples.
    """
    data = setup.data
    if not (setup.trains and matches(data.pads_with_eos) is True):
        return
    is_default = (
        isinstance(data.collator, Absent)
        and equals(setup.trainer_class, "trl.SFTTrainer") is True
        and not version_at_least(setup, "trl 0.16.1")
        and all(
            matches(given.flag("packing")) is False
            for given in (setup.arguments, setup.trainer_arguments)
        )
    )
    is_causal = known_or(data.collator, "").startswith("trl.") or equals(
        data.collator_options.flag("mlm"), False
    )
    masks_by_id = matches(data.collator, _MASKS_PADDING_BY_ID.__contains__)
    if is_default or (masks_by_id is True and holds(is_causal)):
        yield Violation(
            "The tokenizer pads with its end-of-text token, and the collator leaves every padding "
            "id out of the loss. The model is silently never trained to end its text.",
            "use another token for padding, or a collator that masks by position, such as "
            "DataCollatorForSeq2Seq with a labels column.",
            [
                *label(data.pads_with_eos, "the padding token"),
                *label(data.collator, "the collator", "it is created here"),
            ],
        )


@rule("error", "transformers", since="transformers 4.37")
def generation_config_cannot_be_saved(setup: Setup) -> Iterator[Violation]:
    """The model's generation config has sampling settings, but `do_sample` is off.

    Transformers loads such a config with a warning, and raises when it saves the model, which may
    be hours later. An adapter is saved without it. From Transformers 5.23, a config that is
    unchanged from the model's file is saved, so that case is a warning.
    """
    generation = setup.model.generation
    stray: list[tuple[str, Value[object]]] = [
        (name, generation[name])
        for name, neutral in _SAMPLING.items()
        if matches(generation[name], lambda value, neutral=neutral: value != neutral) is True  # type: ignore[misc]
    ]
    saves = setup.did("joint-save", "save_model") or setup.did("save-weights", "save_pretrained")
    checkpoints = setup.trains and matches(setup.saving.strategy, "no".__ne__) is True
    if not (stray and (saves or checkpoints)) or setup.hooks.keys() & _OWN_SAVING:
        return
    samples = generation.flag("do_sample")
    if not (
        setup.framework == "transformers"
        and holds(either(absent(samples), equals(samples, False)), absent(setup.model.adapter))
    ):
        return
    name, value = stray[0]
    places = [each.at for each in (samples, *dict(stray).values()) if isinstance(each, Known)]
    is_from_file = all(at and at.path.endswith(".json") for at in places)
    if is_from_file and not holds(absent(setup.uses("do_sample="))):
        return
    is_certain = not (is_from_file and version_at_least(setup, "transformers 5.23"))
    yield Violation(
        f"The model's generation config has {name}={known(value)}, but do_sample is not true. "
        "Saving the model raises a ValueError"
        + ("." if is_certain else ", if the Trainer has changed a special token in that config."),
        f"set model.generation_config.do_sample = True, or set {name} to None.",
        [
            *(label(setup.model.name, "the model") if is_from_file else []),
            *label(value, name),
            *label(samples, "do_sample"),
        ],
        "error" if is_certain else "warning",
    )
