"""Builds a Transformers model from its config, and a batch for it."""

from __future__ import annotations

import functools
import inspect
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from zdoctor.estimation.trace import Build, ModelFacts, Run
from zdoctor.estimation.worker.kernels import FusedLoss
from zdoctor.memory.job import FULL, HALF, Model
from zdoctor.memory.shape import shape_of
from zdoctor.model.errors import UsageError

MAX_LAYERS = 1000
# Tried in this order for a config that names no class with a head.
_AUTO_CLASSES = (
    *("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForCausalLM"),
    *("AutoModelForImageTextToText", "AutoModelForImageClassification", "AutoModel"),
)
_HUB_OPTIONS = ("revision", "subfolder", "cache_dir")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_QUANTIZED_BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4}
_CTC_SAMPLES_PER_LABEL = 1280


def describe(model: Model) -> ModelFacts:
    config = _config(model)
    cls, text = _class(model, config), config.get_text_config()
    dtype = str(config.to_dict().get("dtype") or config.to_dict().get("torch_dtype"))
    heads = _number(text, "num_attention_heads")
    return ModelFacts(
        cls.__name__,
        HALF if dtype.endswith("16") else FULL,
        _number(text, "hidden_size", "d_model") or max(getattr(text, "hidden_sizes", [0])),
        needs_length=_main_input(cls) != "pixel_values" or config.is_encoder_decoder,
        quantization=_saved_quantization(getattr(config, "quantization_config", None) or {}),
        is_encoder_decoder=bool(config.is_encoder_decoder),
        is_multimodal=_main_input(cls) == "input_ids"
        and any(hasattr(config, f"{kind}_config") for kind in ("vision", "audio")),
        has_experts=_number(text, *_EXPERT_KEYS) > 1,
        has_grouped_queries=0 < _number(text, "num_key_value_heads") < heads,
        shape=shape_of(config.to_dict()) if cls.__name__.endswith("ForCausalLM") else None,
    )


def _number(config: Any, *keys: str) -> int:
    values = (getattr(config, key, None) for key in keys)
    return next((each for each in values if isinstance(each, int)), 0)


def _main_input(cls: Any) -> str:
    name = getattr(cls, "main_input_name", "input_ids")
    return str(name if isinstance(name, str) else name[0])


def _saved_quantization(options: dict[str, Any]) -> tuple[str, int] | None:
    method = str(options.get("quant_method", "bitsandbytes"))
    bits = 4 if options.get("load_in_4bit") else options.get("bits", _QUANTIZED_BITS.get(method, 8))
    return (method, int(bits)) if options else None


@functools.cache
def _config(model: Model) -> Any:
    name = model.name
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise UsageError(f"the model's folder {name} has no config.json.")
    if name.startswith(("/", "./", "../", "~")) and not os.path.exists(name):
        raise UsageError(f"the model's folder {name} does not exist; pass another with --model.")
    options = dict(model.options)
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    try:
        config = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=model.may_run_remote_code, **hub
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"the model {name} comes with its own code, which would run on this machine; "
                "pass --trust-remote-code to allow that."
            ) from None
        cause = " ".join(str(error).split())
        raise UsageError(f"the config.json of {name} could not be loaded: {cause}") from None
    for key, value in options.items():
        if hasattr(config, key) and isinstance(value, int | float):
            setattr(config, key, value)
    for part in (config, config.get_text_config()):
        part.use_cache = False
        if _number(part, "num_hidden_layers") > MAX_LAYERS:
            raise UsageError(f"{name} has over {MAX_LAYERS} layers, which is the limit.")
    return config


def _class(model: Model, config: Any) -> Any:
    """Return the class of the model, or the Auto class that loads its remote code."""
    remote = (getattr(config, "auto_map", None) or {}) if model.may_run_remote_code else {}
    # The name of a model without a head, such as "LlamaModel", says nothing about its task.
    saved = [
        name
        for name in config.architectures or ()
        if name not in modeling_auto.MODEL_MAPPING_NAMES.values()
        and not any(path.endswith(f".{name}") for path in map(str, remote.values()))
    ]
    for name in [model.loader] if model.loader else [*saved, *_AUTO_CLASSES]:
        cls = getattr(transformers, name, None)
        if cls is not None and (name in remote or not hasattr(cls, "_model_mapping")):
            return cls
        if cls is not None and type(config) in cls._model_mapping:
            found = cls._model_mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    wanted = model.loader or "Transformers"
    raise UsageError(f"{wanted} has no class for {model.name}, of the type {config.model_type}.")


def new_model(build: Build, dtype: torch.dtype) -> Any:
    config = _config(build.model)
    cls = _class(build.model, config)
    if hasattr(cls, "_model_mapping"):
        make = functools.partial(cls.from_config, trust_remote_code=True)
    else:
        make = cls._from_config
        # A text model is loaded from its part of a multimodal config.
        if (text := config.get_text_config()) is not config and type(text) is cls.config_class:
            config = text
    _skip_masks(build.attention == "flash")
    # Flash attention keeps what the fused kernels of SDPA do. None lets Transformers choose.
    attention = "eager" if build.attention == "eager" else None
    dtype_key = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    return make(config, attn_implementation=attention, **{dtype_key: dtype})


def _skip_masks(is_flash: bool) -> None:
    """Flash attention needs no mask for a sliding window, and SDPA does."""
    if find_spec("transformers.masking_utils"):
        masks = import_module("transformers.masking_utils")
        mask = (lambda *_, **__: None) if is_flash else masks.sdpa_mask
        masks.AttentionMaskInterface.register("sdpa", mask)


def run_forward(network: Any, base: Any, run: Run) -> tuple[Tensor, Any]:
    """Return the loss and the outputs. `base` is the model without PEFT's wrapper."""
    batch, head = _batch(base, run), base.get_output_embeddings()
    if fuses := run.fuses_loss and isinstance(head, torch.nn.Linear) and "labels" in batch:
        if base.config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch["labels"]
        del batch["labels"]
        vars(head)["forward"] = lambda hidden: FusedLoss.apply(hidden, head.weight)
    try:
        outputs = network(**batch, return_dict=True)
    finally:
        if fuses:
            del head.forward
    loss = outputs.get("loss")
    return outputs[0].mean() if loss is None else loss, outputs


def _batch(model: Any, run: Run) -> dict[str, Tensor]:
    config, rows, length = model.config, run.batch, run.sequence_length or 0
    name, cls = _main_input(model), type(model).__name__
    target = run.target_length or length
    if name == "pixel_values":
        vision = getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        shape = (rows, _number(vision, "num_channels") or 3, *sides)
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = (rows, config.num_mel_bins, 2 * config.max_source_positions)
        target = min(target, config.max_target_positions)
    elif name in ("input_ids", "input_values"):
        shape = (rows, length)
    else:
        raise UsageError(
            f"{cls} takes {name}, whose shape is not known; pass --model MODULE:FACTORY with a "
            "function that returns the model and a batch."
        )
    # Some models look for their special tokens, so a row ends with one and has no other.
    batch = {name: torch.empty(shape, dtype=model.dtype)}
    if name == "input_ids":
        batch[name] = _tokens(config, shape)
    accepted = inspect.signature(model.forward).parameters
    if "start_positions" in accepted:
        return batch | dict.fromkeys(("start_positions", "end_positions"), torch.zeros(rows).long())
    if "labels" not in accepted:
        return batch
    if cls.endswith("Classification") and "Token" not in cls:
        config.pad_token_id = _number(config, "pad_token_id")
        config.problem_type = "single_label_classification"
        return batch | {"labels": torch.zeros(rows, dtype=torch.long)}
    if cls.endswith("CTC"):
        target = run.target_length or max(length // _CTC_SAMPLES_PER_LABEL, 1)
    elif not config.is_encoder_decoder:
        target = length
    elif getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id = 0
    return batch | ({"labels": torch.ones(rows, target, dtype=torch.long)} if target else {})


def _tokens(config: Any, shape: tuple[int, ...]) -> Tensor:
    special = {
        value for key, value in vars(config).items() if "token" in key and type(value) is int
    }
    tokens = torch.full(shape, min({*range(len(special) + 1)} - special))
    tokens[:, -1] = _number(config, "eos_token_id") * config.is_encoder_decoder or tokens[0, 0]
    return tokens
