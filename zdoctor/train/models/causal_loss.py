"""A causal language model's loss, with logits only for the tokens that are predicted.

With a large vocabulary, the logits take more memory than several layers, and most tokens of a chat
are not the assistant's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from zdoctor.train.data.tokens import IGNORE_INDEX
from zdoctor.train.models.objective import default_loss

_CHUNK_ELEMENTS = 1 << 22
_TARGETS = "zdoctor_targets"


def _is_supported(network: Any) -> bool:
    """Return whether the model's own loss is the plain cross-entropy of its output layer."""
    config = network.config.get_text_config()
    has_extra_terms = getattr(config, "output_router_logits", False) or getattr(
        config, "z_loss_coefficient", None
    )
    return isinstance(network.get_output_embeddings(), torch.nn.Module) and not has_extra_terms


def with_targets(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the flat positions from which a token is predicted, to a batch padded on the right.

    Finding them on a GPU would make the host wait.
    """
    rows, columns = (batch["labels"][:, 1:] != IGNORE_INDEX).nonzero(as_tuple=True)
    return {**batch, _TARGETS: rows * batch["labels"].shape[1] + columns}


def loss(network: Any, batch: Any) -> Any:
    """Return the mean loss. A batch that is not from `with_targets` gets the model's own.

    No token attends to padding on the right, so the mask is left out, which allows faster kernels.
    """
    if not (isinstance(batch, Mapping) and _TARGETS in batch):
        return default_loss(network, batch)
    if not _is_supported(network):
        return default_loss(network, {key: batch[key] for key in batch.keys() - {_TARGETS}})
    targets = batch[_TARGETS]

    def select(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0].flatten(0, 1).index_select(0, targets)[None], *inputs[1:]

    # The model itself still calls its output layer, and then scales or caps the logits.
    with network.get_output_embeddings().register_forward_pre_hook(select):
        inputs = {key: batch[key] for key in ("input_ids", "position_ids") if key in batch}
        logits = network(**inputs).logits
    # A few models multiply by the layer's weight without calling it.
    if logits.shape[:2] != (1, len(targets)):
        logits = logits.flatten(0, 1).index_select(0, targets)[None]
    total: Tensor = cast(Any, _CrossEntropy).apply(
        logits[0], batch["labels"].flatten()[targets + 1]
    )
    return total / max(len(targets), 1)


class _CrossEntropy(torch.autograd.Function):
    """The summed cross-entropy. It keeps one tensor of the logits' size; torch's needs three."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor) -> Tensor:
        # In fp16, small probabilities would be lost before the loss scale is applied.
        kept_type = torch.float32 if logits.dtype == torch.float16 else logits.dtype
        context.gradient = torch.empty_like(logits, dtype=kept_type)
        total = torch.zeros((), device=logits.device)
        rows = max(_CHUNK_ELEMENTS // logits.shape[1], 1)
        chunks = (each.split(rows) for each in (logits, labels[:, None], context.gradient))
        for chunk, right, gradient in zip(*chunks, strict=True):
            scores = chunk.log_softmax(1, dtype=torch.float32)
            total -= scores.gather(1, right).sum()
            gradient.copy_(scores.exp_().scatter_add_(1, right, scores.new_full(right.shape, -1)))
        return total

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, None]:
        return vars(context).pop("gradient").mul_(scale), None
