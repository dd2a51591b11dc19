"""Builds the model for a config. Its weights are materialized only when an engine asks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zdoctor.instrument import randomness
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.layout import ModelLayout
from zdoctor.train.checkpoint.readers import SavedState
from zdoctor.train.gpt import GPT
from zdoctor.train.models import causal_loss
from zdoctor.train.models.blocks import find_blocks
from zdoctor.train.models.objective import ModelWithLoss
from zdoctor.train.models.weights import WeightInitializer
from zdoctor.train.user_code import UserCode


@dataclass(frozen=True)
class Model:
    """A model that no engine has wrapped yet, with what an engine needs to shard it."""

    # `root(batch)` returns the batch's mean loss, and `root(batch, predict=True)` its outputs.
    root: nn.Module
    # The user's module, inside `root`. For the built-in GPT, it is `root` itself.
    network: nn.Module
    # The units of sharding, activation checkpointing and compilation, by name.
    blocks: dict[str, nn.Module]
    layout: ModelLayout
    # Materializes the weights of a block, or of what remains of the root. An engine that shards
    # each block before it fills the next never holds the whole model.
    materialize: Callable[[nn.Module], None]


def build(config: TrainConfig, code: UserCode, saved: SavedState | None) -> Model:
    """Build the model, to be filled with the weights in `saved` if that is given.

    It is built on the CPU from one seed, so it starts the same on every rank and device.
    """
    randomness.seed(config.seed)
    torch.manual_seed(config.seed)
    root: nn.Module
    network: nn.Module
    lora = config.model.lora
    if config.model.is_built_in:
        with torch.device("cpu" if lora else "meta"):
            root = network = GPT(config.model, config.activation_checkpointing)
    else:
        network = _build_network(config, code)
        loss = code.get("model.loss", config.model.loss)
        if config.model.pretrained and not loss:
            loss = causal_loss.loss
        root = ModelWithLoss(network, loss, code.get("model.predict", config.model.predict))
    if lora:
        import_module("zdoctor.train.models.lora").inject(network, config)
    root.train()

    blocks = find_blocks(root, config.model.blocks)
    if config.activation_checkpointing and not blocks:
        raise UsageError(
            "activation_checkpointing is true, but no blocks were found in the model; "
            "list their class names in model.blocks."
        )
    for block in blocks.values() if config.activation_checkpointing and root is not network else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for module in (blocks.values() or [root]) if config.compile else ():
        module.compile()

    layout = ModelLayout.from_model(
        root, config.optimizer.weight_decay_on == "matrices", bool(lora)
    )
    if not layout.groups:
        raise UsageError("the model has no parameter that requires a gradient.")
    init_fns = root.init_fns() if isinstance(root, GPT) and not lora else []
    frozen_type = torch.bfloat16 if config.model.frozen_dtype == "bf16" else torch.float32
    initializer = WeightInitializer(root, init_fns, saved, frozen_type)
    return Model(root, network, blocks, layout, initializer.materialize)


def _build_network(config: TrainConfig, code: UserCode) -> nn.Module:
    if config.model.pretrained:
        network = import_module("zdoctor.train.models.pretrained").load_model(config.model)
    else:
        network = code.make("model.factory", config.model.factory, config.model.arguments)
    if not isinstance(network, nn.Module):
        raise UsageError(
            f"model.factory returned a {type(network).__name__}, not a torch.nn.Module."
        )
    # Training needs no KV cache, and activation checkpointing would append to it twice.
    for hf_config in (getattr(module, "config", None) for module in network.modules()):
        if hf_config is not None and getattr(hf_config, "use_cache", False):
            hf_config.use_cache = False
    return network
