"""Hashes a batch, so that ranks can compare their batches without sending them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def digest(batch: Any) -> str | None:
    """Return a hash of the batch, or None if a part of it cannot be hashed and so might differ."""
    if batch is None:
        return None  # The module draws its own batches from an iterator.
    found = hashlib.sha256()
    try:
        for part in _bytes(batch):
            found.update(part)
    except (TypeError, RuntimeError):
        return None
    return found.hexdigest()


def _bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bytes(item)
    elif value is None or isinstance(value, int | float | str | bytes):
        yield repr(value).encode()
    else:
        raise TypeError(type(value).__name__)
