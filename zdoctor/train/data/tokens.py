"""Converts text to tokens, and pads samples of tokens into a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch

from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig

# The label that torch's cross-entropy ignores.
IGNORE_INDEX = -100


class Tokenizer:
    """The configured Hugging Face tokenizer, or a byte tokenizer if there is none.

    With bytes as tokens, a newline is the end-of-text token.
    """

    def __init__(self, config: TrainConfig) -> None:
        self._settings = config.model
        self._key = "data.tokenizer" if config.data.tokenizer else "model.pretrained"
        self._name = config.data.tokenizer or config.model.pretrained
        self.is_bytes = self._name is None
        # The built-in GPT uses a sample's last byte only as a label, so it takes one more.
        self.sample_length = config.model.context + config.model.is_built_in

    @cached_property
    def pretrained(self) -> Any:
        load = import_module("zdoctor.train.models.pretrained").load_tokenizer
        return None if self.is_bytes else load(self._key, self._name, self._settings)

    @property
    def eos_token(self) -> int | None:
        return ord("\n") if self.is_bytes else self.pretrained.eos_token_id

    def identity(self) -> list[Any]:
        """Return everything on which the tokens of a text or a chat depend."""
        if self.is_bytes:
            return []
        loaded = self.pretrained
        rules = loaded.backend_tokenizer.to_str() if loaded.is_fast else loaded.get_vocab()
        return [rules, loaded.chat_template, loaded.eos_token_id]

    def encode_sample(self, texts: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt, if there is one, and of the text that ends a sample."""
        *prompts, text = texts
        prompt = self.encode(prompts[0], is_start=True) if prompts else []
        ending = [] if self.eos_token is None else [self.eos_token]
        return prompt, self.encode(text, is_start=not prompts) + ending

    def encode_prompt(self, text: str, is_chat: bool) -> list[int]:
        """Tokenize a prompt. For a chat, it is the user's message, and the assistant goes on."""
        if not is_chat:
            return self.encode(text, is_start=True) or [self.eos_token or 0]
        messages = [{"role": "user", "content": text}]
        return self.encode(
            self.pretrained.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        )

    def require_matching_vocabulary(self, network: Any) -> None:
        """Raise UsageError if the tokenizer does not fit the model's vocabulary.

        A token outside the embedding would otherwise crash the first step that contains one.
        """
        rows = getattr(getattr(network, "config", None), "vocab_size", None)
        if not isinstance(rows, int):
            return
        if self.is_bytes and rows > 2 * 256:
            raise UsageError(
                f"the model has a vocabulary of {rows} tokens, but would be fed bytes; "
                "set data.tokenizer."
            )
        if self._key == "data.tokenizer" and len(self.pretrained) > rows:
            raise UsageError(
                f"data.tokenizer has {len(self.pretrained)} tokens, "
                f"but the model's vocabulary has only {rows}."
            )

    def encode(self, text: str, is_start: bool = False) -> list[int]:
        """Tokenize `text`. At the start of a sample, add the leading special tokens."""
        if self.is_bytes:
            return list(text.encode())
        tokens: list[int] = self.pretrained.encode(text, add_special_tokens=is_start, verbose=False)
        return tokens[:-1] if is_start and tokens[-1:] == [self.eos_token] else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        if self.is_bytes:
            return bytes(token % 256 for token in tokens).decode(errors="replace")
        return str(self.pretrained.decode(tokens))


def pad(samples: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Pad samples on the right into a batch of `input_ids`, `attention_mask` and `labels`.

    A sample is a sequence of tokens, or a mapping with `input_ids` and optionally the other two.
    """
    rows = []
    for sample in samples:
        columns = sample if isinstance(sample, Mapping) else {"input_ids": sample}
        if isinstance(sample, str) or "input_ids" not in columns:
            raise UsageError(
                "a sample must be a sequence of tokens or have input_ids; for other samples, "
                "set data.collate to a function that builds a batch from them."
            )
        tokens = torch.as_tensor(columns["input_ids"], dtype=torch.long)
        mask = torch.as_tensor(columns.get("attention_mask", torch.ones_like(tokens))).long()
        labels = torch.as_tensor(columns.get("labels", tokens)).long()
        rows.append((tokens, mask, labels.masked_fill(mask == 0, IGNORE_INDEX)))
    # Even a batch of empty texts needs one input token and one label.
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


def count_tokens(batch: Any) -> int:
    """Return the number of tokens in a padded or packed batch, or 0 for any other batch."""
    if isinstance(batch, Mapping) and "attention_mask" in batch:
        return int(batch["attention_mask"].sum())
    if isinstance(batch, Mapping) and "position_ids" in batch:
        # Padding has position 0, like the token before each position 1.
        return int((batch["position_ids"] > 0).sum() + (batch["position_ids"] == 1).sum())
    return 0


def count_targets(batch: Any) -> float:
    """Return the number of tokens in a causal model's loss: each row's labels but the first."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else batch
    if not isinstance(labels, torch.Tensor) or labels.dim() != 2:
        raise UsageError(
            "a batch has no labels with a row for each sample, so its tokens cannot be counted; "
            "set model.weight to a function that returns the number of items in a batch's loss."
        )
    return int((labels[:, 1:] != IGNORE_INDEX).sum())
