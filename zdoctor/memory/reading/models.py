"""Reads a job's model, its dtype, its adapter and its sequence length."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from zdoctor.memory.job import FULL, HALF, Adapter, Job, Model, Options, Quantization
from zdoctor.memory.reading.guesses import Guess, Guesses, version_at_least
from zdoctor.model.settings import Section, Settings
from zdoctor.model.setup import Setup
from zdoctor.model.values import ABSENT, Absent, Known, Unknown, Value, first_set, known_or

# What recipes of Axolotl and LLaMA-Factory, the example scripts of Transformers and zdoctor's own
# config call these settings. They are read only if the script itself does not tell.
_NAME_KEYS = ("model_name_or_path", "base_model", "model.pretrained")
_LENGTH_KEYS = (
    *("sequence_len", "cutoff_len", "model.context", "block_size", "max_seq_length"),
    *("model_max_length", "max_source_length", "max_length"),
)
_LORA_KEYS = {
    "r": ("lora_r", "lora_rank"),
    "target_modules": ("lora_target_modules", "lora_target"),
    "lora_dropout": ("lora_dropout",),
    "modules_to_save": ("lora_modules_to_save", "additional_target"),
}
_OWN_LORA = (
    *(("r", "rank"), ("target_modules", "targets")),
    *(("lora_dropout", "dropout"), ("modules_to_save", "modules_to_save")),
)
_CHECKPOINT_CALLS = (
    *("apply_activation_checkpointing", "checkpoint_wrapper", "utils.checkpoint.checkpoint"),
    *("checkpoint_sequential", "deepspeed.*checkpointing.checkpoint"),
)
BUILT_IN_GPT = "zdoctor.train.gpt:with_batch"


def with_model(job: Job, setup: Setup, guesses: Guesses) -> Job:
    quantization = _quantization(setup, guesses)
    adapter = _adapter(setup, guesses)
    is_trl = known_or(setup.trainer_class, "").startswith("trl.")
    if adapter and quantization and is_trl:
        adapter = adapter._replace(is_fp32=job.precision != "bf16")
    if adapter and (
        (is_trl and version_at_least(setup, "trl", "1.7"))
        or not version_at_least(setup, "deepspeed", "0.19.2")
    ):
        adapter = adapter._replace(is_cast_in_zero3=True)
    attention = known_or(setup.model.attention, "sdpa")
    wants_flash = any(
        known_or(setup.arguments[key], None) in (True, "fa2")
        for key in ("flash_attention", "flash_attn")
    )
    return job._replace(
        model=_model(setup),
        weight_bytes=_weight_bytes(job, setup, guesses),
        adapter=adapter,
        quantization=quantization,
        sequence_length=_sequence_length(setup, guesses),
        target_length=known_or(_named(setup, ("max_target_length",), "integer"), None),
        checkpointing="full" if _checkpoints(setup, guesses) else "off",
        attention="flash"
        if "flash" in attention or wants_flash
        else ("eager" if attention == "eager" else "sdpa"),
    )


def _named(setup: Setup, keys: tuple[str, ...], kind: str = "text") -> Value[Any]:
    """Return the first of these keys that the arguments or the script's flags state."""
    sources = [setup.arguments, *([setup.launcher.script_flags] if setup.launcher else [])]
    values = (getattr(source, kind)(key) for key in keys for source in sources)
    is_own = setup.framework == "zdoctor"
    return next((e for e in values if isinstance(e, Known) and (e.at or is_own)), ABSENT)


def _model(setup: Setup) -> Model:
    spec, arguments = setup.model, setup.arguments
    if setup.framework == "zdoctor" and not {"model.pretrained", "model.factory"} & {*arguments}:
        keys = ("layers", "width", "heads", "context")
        sizes = tuple((key, known_or(arguments[f"model.{key}"], 1)) for key in keys)
        return Model(BUILT_IN_GPT, options=sizes, is_factory=True)
    if not isinstance(spec.name, Known):
        name = _named(setup, _NAME_KEYS)
        return Model(
            _beside(name.value, name.at.path) if isinstance(name, Known) and name.at else ""
        )
    options = tuple(_plain(spec.options))
    if spec.config.at and "snapshots" not in spec.config.at.path:
        # The folder was found from the job's own directory, and is already that of the subfolder.
        options = tuple(each for each in options if each[0] != "subfolder")
        folder = os.path.dirname(spec.config.at.path) or os.curdir
        return Model(folder, _loader(setup), options)
    return Model(spec.name.value, _loader(setup), options)


def _beside(name: str, file: str) -> str:
    path = os.path.join(os.path.dirname(file), name)
    return path if os.path.isdir(path) and not os.path.isdir(name) else name


def _loader(setup: Setup) -> str:
    """Return the class that the code names. One from `config.json` is left to the worker."""
    name: str = known_or(setup.model.loader, "")
    return "" if name in known_or(setup.model.config["architectures"], ()) else name


def _plain(options: Settings) -> Iterator[tuple[str, object]]:
    for key in options:
        value = known_or(options[key], None)
        if key.isidentifier() and value is not None and not isinstance(value, Section | dict):
            is_list = isinstance(value, list)
            if not is_list or all(isinstance(each, str | int) for each in value):
                yield key, tuple(value) if is_list else value


def _weight_bytes(job: Job, setup: Setup, guesses: Guesses) -> int | None:
    spec = setup.model
    if setup.framework == "zdoctor" and known_or(setup.arguments["model.lora.rank"], 0):
        return HALF if known_or(setup.arguments["model.frozen_dtype"], "") == "bf16" else FULL
    if setup.framework == "zdoctor" or (setup.has_script and isinstance(spec.dtype, Absent)):
        return FULL
    if isinstance(spec.dtype, Known):
        is_saved = spec.dtype.at is not None and spec.dtype.at == spec.config.at
        return None if is_saved else HALF if spec.dtype.value.endswith("16") else FULL
    stated = _named(setup, ("dtype", "torch_dtype"))
    if isinstance(stated, Known) and stated.value != "auto":
        return HALF if stated.value.endswith("16") else FULL
    is_unseen = any(isinstance(spec.options[key], Unknown) for key in ("dtype", "torch_dtype"))
    if is_unseen or not setup.has_script:
        text = "The dtype in which the model is loaded was not found, and is taken to be "
        if "finetuning_type" in setup.arguments.values and not _is_recipe_lora(setup):
            # LLaMA-Factory casts what trains to fp32.
            return HALF if job.precision.endswith("-true") else FULL
        guesses["weight_bytes"] = Guess(f"{text}that of its files", "either", "the model's dtype")
    return None


def _is_recipe_lora(setup: Setup) -> bool:
    kinds = (known_or(setup.arguments[key], "") for key in ("adapter", "finetuning_type"))
    return not setup.has_script and any(kind in ("lora", "qlora") for kind in kinds)


def _adapter(setup: Setup, guesses: Guesses) -> Adapter | None:
    stated = setup.model.adapter
    if setup.framework == "zdoctor" and known_or(setup.arguments["model.lora.rank"], 0):
        own = {name: known_or(setup.arguments[f"model.lora.{k}"], None) for name, k in _OWN_LORA}
        own["target_modules"] = own["target_modules"] or "all-linear"
        return Adapter(options=tuple(each for each in own.items() if each[1]))
    if isinstance(stated, Absent) and _is_recipe_lora(setup):
        return Adapter(options=_recipe_lora(setup.arguments))
    if not isinstance(stated, Known):
        if isinstance(stated, Unknown):
            guesses.take("adapter", stated, "none", "The adapter", "too-high")
        return None
    spec, options = stated.value, dict(_plain(stated.value.options))
    for key, value in (("target_modules", spec.targets), ("modules_to_save", spec.modules_to_save)):
        if isinstance(value, Known):
            options[key] = value.value
    if unknown := next((e for e in (spec.rank, spec.targets) if isinstance(e, Unknown)), None):
        text = "The adapter's rank or layers were not found, and are taken to be PEFT's defaults"
        guesses["adapter"] = Guess(text, "too-low", unknown.needs)
    is_fp32 = not isinstance(setup.uses("autocast_adapter_dtype=False"), Known)
    return Adapter(known_or(spec.method, "lora"), tuple(options.items()), is_fp32)


def _recipe_lora(arguments: Settings) -> Options:
    stated = dict(_plain(arguments))
    options = {name: stated[k] for name, keys in _LORA_KEYS.items() for k in keys if k in stated}
    if stated.get("lora_target_linear") or options.get("target_modules", "all") == "all":
        options["target_modules"] = "all-linear"
    for name in ("target_modules", "modules_to_save"):
        if isinstance(text := options.get(name), str) and text.replace(",", "").isidentifier():
            options[name] = tuple(text.split(","))
    return tuple(options.items())


def _quantization(setup: Setup, guesses: Guesses) -> Quantization | None:
    """Return what the job asks for. The worker reports a checkpoint that is saved quantized."""
    spec = setup.model
    if isinstance(spec.quantization, Unknown) and isinstance(spec.name, Known):
        guesses.take("quantization", spec.quantization, "none", "The quantization", "too-high")
    method = known_or(spec.quantization, "")
    if not setup.has_script and not method:
        asked = [bits for bits in (4, 8) if known_or(setup.arguments[f"load_in_{bits}bit"], False)]
        bits = known_or(setup.arguments.integer("quantization_bit"), asked[0] if asked else None)
        return Quantization(bits, is_nested=True) if bits in (4, 8) else None
    if not method or (spec.config.at and getattr(spec.quantization, "at", None) == spec.config.at):
        return None
    configs = setup.calls("BitsAndBytesConfig")
    nested = [call.arguments.flag("bnb_4bit_use_double_quant") for call in configs]
    nested.append(setup.arguments.flag("use_bnb_nested_quant"))
    # Older versions of TRL prepare a quantized model by themselves.
    is_old_trl = "trl" in setup.releases and not version_at_least(setup, "trl", "0.24")
    is_float = "float" in known_or(spec.quantization_storage, "")
    return Quantization(
        8 if "8" in method else 4,
        any(known_or(each, False) for each in nested),
        bool(setup.calls("prepare_model_for_kbit_training")) or (is_old_trl and not is_float),
        is_float,
        not version_at_least(setup, "transformers", "5"),
    )


def _sequence_length(setup: Setup, guesses: Guesses) -> int | None:
    stated = setup.model.sequence_length
    if not isinstance(stated, Known):
        stated = _named(setup, _LENGTH_KEYS, "integer")
        if isinstance(stated, Known) and setup.has_script and setup.framework != "zdoctor":
            text = f"The sequence length is taken to be the {stated.value} at {stated.at}"
            guesses["sequence_length"] = Guess(text, "either", "the sequence length")
    length: int = known_or(stated, 0)
    return length if length > 0 else None


def _checkpoints(setup: Setup, guesses: Guesses) -> bool:
    mode = setup.model.gradient_checkpointing
    switches = [
        setup.fsdp.flag("activation_checkpointing"),
        first_set(
            *(setup.arguments.flag(f"{e}_checkpointing") for e in ("activation", "gradient"))
        ),
        *(setup.strategy_arguments[f"activation_checkpointing{end}"] for end in ("", "_policy")),
    ]
    if known_or(mode, "off") != "off" or any(known_or(each, False) for each in switches):
        return True
    if isinstance(setup.uses(*_CHECKPOINT_CALLS), Known):
        return True
    if "finetuning_type" in setup.arguments.values:
        # LLaMA-Factory has it on by default.
        return not known_or(setup.arguments.flag("disable_gradient_checkpointing"), False)
    if unknown := next((each for each in (mode, switches[1]) if isinstance(each, Unknown)), None):
        guesses.take("checkpointing", unknown, "off", "Activation checkpointing", "too-high")
    return False
