"""Text to tokens, and samples of tokens to a padded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

# The label that torch's cross-entropy leaves out.
IGNORE_INDEX = -100


class Tokenizer:
    """The job's Hugging Face tokenizer. Without one, tokens are bytes and a newline ends a text."""

    def __init__(self, config: TrainConfig) -> None:
        self._settings = config.model
        self._key = "data.tokenizer" if config.data.tokenizer else "model.pretrained"
        self._name = config.data.tokenizer or config.model.pretrained
        self.is_bytes = self._name is None
        # The built-in GPT never reads a sample's last byte, and so has room for one more.
        self.sample_length = config.model.context + config.model.is_built_in

    @cached_property
    def pretrained(self) -> Any:
        load = import_module("zdoctor.train.models.pretrained").load_tokenizer
        return None if self.is_bytes else load(self._key, self._name, self._settings)

    @property
    def eos_token(self) -> int | None:
        return ord("\n") if self.is_bytes else self.pretrained.eos_token_id

    def require_matching_vocabulary(self, network: Any) -> None:
        """A token beyond the embedding would crash the run at whichever step first has one."""
        rows = getattr(getattr(network, "config", None), "vocab_size", None)
        if not isinstance(rows, int):
            return
        if self.is_bytes and rows > 2 * 256:
            raise UsageError(
                f"the model has {rows} tokens, and would be fed bytes; name a data.tokenizer."
            )
        if self._key == "data.tokenizer" and len(self.pretrained) > rows:
            raise UsageError(
                f"data.tokenizer has {len(self.pretrained)} tokens, and the model has {rows}."
            )

    def encode(self, text: str, is_start: bool = False) -> list[int]:
        """A text that `is_start` a sample gets the special tokens that the tokenizer puts first."""
        if self.is_bytes:
            return list(text.encode())
        tokens: list[int] = self.pretrained.encode(text, add_special_tokens=is_start, verbose=False)
        return tokens[:-1] if is_start and tokens[-1:] == [self.eos_token] else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if self.is_bytes:
            return bytes(token % 256 for token in tokens).decode(errors="replace")
        return str(self.pretrained.decode(tokens))


def pad(samples: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Pads on the right. A sample is its tokens, or has `input_ids` and perhaps the other two."""
    rows = []
    for sample in samples:
        columns = sample if isinstance(sample, Mapping) else {"input_ids": sample}
        if isinstance(sample, str) or "input_ids" not in columns:
            raise UsageError(
                "a sample must be tokens, or have input_ids; or name a function that makes "
                "a batch of samples in data.collate."
            )
        tokens = torch.as_tensor(columns["input_ids"], dtype=torch.long)
        mask = torch.as_tensor(columns.get("attention_mask", torch.ones_like(tokens))).long()
        labels = torch.as_tensor(columns.get("labels", tokens)).long()
        rows.append((tokens, mask, labels.masked_fill(mask == 0, IGNORE_INDEX)))
    # Even a batch of empty texts needs a token to read and one to predict.
    shape = len(rows), max(2, *(len(tokens) for tokens, _, _ in rows))
    batch = {
        "input_ids": torch.zeros(shape, dtype=torch.long),
        "attention_mask": torch.zeros(shape, dtype=torch.long),
        "labels": torch.full(shape, IGNORE_INDEX),
    }
    for number, row in enumerate(rows):
        for padded, values in zip(batch.values(), row, strict=True):
            padded[number, : len(values)] = values
    return batch


def count_targets(batch: Any) -> float:
    """A causal model predicts each label but the first."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else batch
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2:
        raise UsageError(
            "a batch has no labels with a row for each sample, so its tokens cannot be counted; "
            "name a function that weighs it in model.weight."
        )
    return int((labels[:, 1:] != IGNORE_INDEX).sum())
