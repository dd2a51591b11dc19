"""Adds a LoRA adapter to a model through PEFT, and converts its tensors to PEFT's file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor, nn

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

WEIGHTS = "adapter_model.safetensors"
# The built-in GPT has learned nothing, so its output layer must train too.
_BUILT_IN_TARGETS = ["qkv", "mix", "mlp.1", "mlp.3", "head"]


def inject(network: Any, config: TrainConfig, as_peft_model: bool = False) -> Any:
    """Add the adapter in place, and freeze everything else. Return the model or its PeftModel."""
    settings, name = config.model.lora, config.model.pretrained
    everything = _BUILT_IN_TARGETS if config.model.is_built_in else "all-linear"
    lora = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=settings.targets or everything,
        modules_to_save=settings.modules_to_save,
        task_type="CAUSAL_LM" if name else None,
        base_model_name_or_path=str(Path(name).absolute())
        if name and Path(name).is_dir()
        else name,
        revision=config.model.arguments.get("revision"),
    )
    names = [f".{each}" for each, _ in network.named_modules()]
    for key in ("targets", "modules_to_save"):
        # PEFT ignores a name that matches nothing, as long as another one matches.
        for wanted in getattr(settings, key) or ():
            if not any(each.endswith(f".{wanted}") for each in names):
                raise UsageError(
                    f"model.lora.{key} names {wanted}, but the model has no such layer."
                )
    if any(each.is_meta for each in network.parameters()):
        raise UsageError(
            "model.lora needs a model with weights, but this one is on the meta device."
        )
    torch.manual_seed(config.seed)
    try:
        if as_peft_model:
            return peft.get_peft_model(network, lora)
        peft.inject_adapter_in_model(lora, network)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"model.lora cannot be added to this model: {cause}") from error
    for module in network.modules():
        # Under mixed precision, casting the input to the adapter's dtype only makes an fp32 copy.
        if hasattr(module, "cast_input_dtype_enabled") and config.precision != "fp32":
            module.cast_input_dtype_enabled = False
    return network


def save_config(network: nn.Module, folder: Path) -> None:
    vars(network)["peft_config"]["default"].save_pretrained(str(folder))


def in_peft_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the adapter's tensors under the names that they have in PEFT's file."""
    own = re.compile(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default\b")
    return {
        "base_model.model." + own.sub(lambda found: found[1] or "", name): tensor
        for name, tensor in tensors.items()
        if own.search(name)
    }


def load(network: nn.Module, folder: Path) -> Any:
    """Return `network` with the adapter in `folder`, as a user of PEFT would load it."""
    return peft.PeftModel.from_pretrained(network, str(folder), torch_device="cpu")


def merged(network: Any, folder: Path) -> Any:
    """Return a Transformers model with the adapter in `folder` added to its weights."""
    head, embeddings = network.get_output_embeddings(), network.get_input_embeddings()
    is_tied = head is not None and head.weight is embeddings.weight
    adapted = load(network, folder)
    # A change to one of two tied layers must not reach the other.
    now = (network.get_output_embeddings(), network.get_input_embeddings())
    if is_tied and now != (head, embeddings):
        head.weight = nn.Parameter(head.weight.clone())
        network.config.get_text_config().tie_word_embeddings = False
    return adapted.merge_and_unload()
