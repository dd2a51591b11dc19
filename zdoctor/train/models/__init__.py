"""Builds a job's model, with no memory of its own for the weights until an engine asks."""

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
from zdoctor.train.checkpoint.layout import Layout
from zdoctor.train.checkpoint.readers import SavedState
from zdoctor.train.gpt import GPT
from zdoctor.train.models.blocks import find_blocks
from zdoctor.train.models.objective import Objective
from zdoctor.train.models.weights import Weights
from zdoctor.train.user_code import UserCode


@dataclass(frozen=True)
class Model:
    # `root(batch)` is the batch's mean loss, and `root(batch, predict=True)` its outputs.
    root: nn.Module
    # The module that the user knows, which may lie inside the root.
    network: nn.Module
    # The units that are sharded, recomputed and compiled, by name.
    blocks: dict[str, nn.Module]
    layout: Layout
    # Gives a block, or all that is left of the root, its weights. An engine that shards each block
    # before it asks for the next never holds the whole model.
    fill: Callable[[nn.Module], None]


def build(job: TrainConfig, code: UserCode, saved: SavedState | None) -> Model:
    """From one seed and on the CPU, so it starts the same on every rank and device."""
    randomness.seed(job.seed)
    torch.manual_seed(job.seed)
    root: nn.Module
    network: nn.Module
    if job.model.is_built_in:
        with torch.device("meta"):
            root = network = GPT(job.model, job.activation_checkpointing)
    else:
        network = _network(job, code)
        loss = code.get("model.loss", job.model.loss)
        root = Objective(network, loss, code.get("model.predict", job.model.predict))
    root.train()

    blocks = find_blocks(root, job.model.blocks)
    if job.activation_checkpointing and not blocks:
        raise UsageError("activation_checkpointing finds no blocks; name them in model.blocks.")
    for block in blocks.values() if job.activation_checkpointing and root is not network else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    for module in (blocks.values() or [root]) if job.compile else ():
        module.compile()

    layout = Layout.of(root, job.optimizer.weight_decay_on == "matrices")
    if not layout.groups:
        raise UsageError("the model has no parameter that requires a gradient.")
    weights = Weights(root, root.draws() if isinstance(root, GPT) else [], saved)
    return Model(root, network, blocks, layout, weights.fill)


def _network(job: TrainConfig, code: UserCode) -> nn.Module:
    if job.model.pretrained:
        network = import_module("zdoctor.train.models.pretrained").load_model(job.model)
    else:
        network = code.make("model.factory", job.model.factory, job.model.arguments)
    if not isinstance(network, nn.Module):
        raise UsageError(f"model.factory gave a {type(network).__name__}, not a torch.nn.Module.")
    # Training has no use for Transformers' cache of keys, and recomputing would add to it twice.
    for config in (getattr(module, "config", None) for module in network.modules()):
        if config is not None and getattr(config, "use_cache", False):
            config.use_cache = False
    return network
