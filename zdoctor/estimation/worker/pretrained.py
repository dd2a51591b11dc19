"""Builds a Transformers model from its config, and runs its forward pass."""

from __future__ import annotations

import functools
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from zdoctor.estimation.trace import Build, ModelFacts, Run
from zdoctor.estimation.worker.batches import length_unit, main_input, new_batch, number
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


def describe(model: Model) -> ModelFacts:
    config = _config(model)
    cls, text = _class(model, config), config.get_text_config()
    dtype = str(config.to_dict().get("dtype") or config.to_dict().get("torch_dtype"))
    heads = number(text, "num_attention_heads")
    return ModelFacts(
        cls.__name__,
        HALF if dtype.endswith("16") else FULL,
        number(text, "hidden_size", "d_model") or max(getattr(text, "hidden_sizes", [0])),
        length_unit(cls, config),
        quantization=_saved_quantization(getattr(config, "quantization_config", None) or {}),
        is_encoder_decoder=bool(config.is_encoder_decoder),
        is_multimodal=main_input(cls) == "input_ids"
        and any(hasattr(config, f"{kind}_config") for kind in ("vision", "audio")),
        has_experts=number(text, *_EXPERT_KEYS) > 1,
        has_grouped_queries=0 < number(text, "num_key_value_heads") < heads,
        shape=shape_of(config.to_dict()) if cls.__name__.endswith("ForCausalLM") else None,
    )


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
        if number(part, "num_hidden_layers") > MAX_LAYERS:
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
    batch, head = new_batch(base, run), base.get_output_embeddings()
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
