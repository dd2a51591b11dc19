"""The built-in model: a small GPT over bytes.

It has no dropout, so the seed and the batches determine its loss curve.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from zdoctor.model.train_config import ModelSettings

VOCAB_SIZE = 256


class Block(nn.Module):
    """One pre-norm transformer layer, which is the unit of sharding."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        batch, length, _ = hidden.shape
        qkv = self.qkv(self.attention_norm(hidden)).view(batch, length, 3, self.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        result: Tensor = hidden + self.mlp(hidden)
        return result


class GPT(nn.Module):
    """A decoder-only transformer with learned positions, whose tokens are bytes."""

    def __init__(self, settings: ModelSettings, activation_checkpointing: bool = False) -> None:
        super().__init__()
        self.activation_checkpointing = activation_checkpointing
        self.tokens = nn.Embedding(VOCAB_SIZE, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.blocks = nn.Sequential(
            *(Block(settings.width, settings.heads) for _ in range(settings.layers))
        )
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, VOCAB_SIZE, bias=False)
        for _, initialize in self.init_fns():
            initialize()

    def init_fns(self) -> list[tuple[nn.Module, Callable[[], object]]]:
        """Return the (module, function) pairs that override the layers' default weights."""
        return [
            (module, partial(nn.init.normal_, module.weight, std=0.02))
            for module in self.modules()
            if isinstance(module, nn.Linear | nn.Embedding)
        ]

    def forward(self, batch: Tensor | Mapping[str, Tensor], predict: bool = False) -> Tensor:
        """Return the mean next-byte loss of `batch`, or the logits if `predict` is set."""
        tokens = batch if isinstance(batch, Tensor) else batch["input_ids"]
        if predict:
            return self._logits(tokens)
        labels = batch if isinstance(batch, Tensor) else batch["labels"]
        logits = self._logits(tokens[:, :-1])
        return functional.cross_entropy(logits.float().flatten(0, 1), labels[:, 1:].flatten())

    def _logits(self, inputs: Tensor) -> Tensor:
        position_ids = torch.arange(inputs.shape[1], device=inputs.device)
        hidden = self.tokens(inputs) + self.positions(position_ids)
        for block in self.blocks:
            hidden = (
                checkpoint(block, hidden, use_reentrant=False)
                if self.activation_checkpointing
                else block(hidden)
            )
        logits: Tensor = self.head(self.norm(hidden))
        return logits


def with_batch(layers: int, width: int, heads: int, context: int) -> tuple[GPT, Tensor]:
    """Return the model with a batch of one sample, for `zdoctor estimate`."""
    model = GPT(ModelSettings(layers, width, heads, context))
    return model, torch.zeros(1, context + 1, dtype=torch.long)
