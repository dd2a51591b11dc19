"""Attaches a PEFT adapter to a model, and marks the layers that would be quantized."""

from __future__ import annotations

import dataclasses
import functools
import math
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from zdoctor.estimation.worker.kernels import QuantizedLinear
from zdoctor.memory.job import FULL, Adapter, Quantization
from zdoctor.model.errors import UsageError

# The weights that share a scale at 4 bits, and the scales that share one if those are quantized.
_BLOCK, _NESTED_BLOCK = 64, 256


def quantize(network: Any, quantization: Quantization) -> dict[int, int]:
    """Make the linear layers but the output layer act as quantized ones.

    Return the bytes that each such weight would take, by its `id`.
    """
    head = getattr(network, "get_output_embeddings", lambda: None)() or [*network.modules()][-1]
    sizes = {}
    for layer in network.modules():
        if layer is not head and (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"):
            features = getattr(layer, "nf", None) or layer.out_features
            layer.forward = functools.partial(_quantized_forward, layer, features)
            count = layer.weight.numel()
            scales = count / _BLOCK * (1 + FULL / _NESTED_BLOCK if quantization.is_nested else FULL)
            extra = FULL * features if quantization.bits == 8 else scales
            sizes[id(layer.weight)] = math.ceil(count * quantization.bits / 8 + extra)
    return sizes


def _quantized_forward(layer: Any, features: int, inputs: Tensor) -> Any:
    return QuantizedLinear.apply(inputs, layer.weight, features)


def attach(network: nn.Module, adapter: Adapter) -> Any:
    """Return PEFT's wrapper around the model. Raises UsageError if PEFT rejects the adapter."""
    peft = import_module("peft")
    classes = {c.__name__.lower(): c for c in peft.PEFT_TYPE_TO_CONFIG_MAPPING.values()}
    if (cls := classes.get(f"{adapter.method}config")) is None:
        raise UsageError(f"PEFT {peft.__version__} has no adapter called {adapter.method}.")
    # The way in which the weights start does not change their size, and some ways need data.
    known = {field.name for field in dataclasses.fields(cls)} - {"init_lora_weights", "peft_type"}
    options = {
        key: [*value] if isinstance(value, tuple) else value
        for key, value in adapter.options
        if key in known
    }
    try:
        return peft.get_peft_model(network, cls(**options))
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(
            f"PEFT cannot attach the adapter; name its layers with --lora-targets: {cause}"
        ) from None
