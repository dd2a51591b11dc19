"""Moves a batch of any structure to the device."""

from collections.abc import Mapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device, float_type: torch.dtype | None = None) -> Any:
    """Move each tensor in `batch` to `device`, and cast floats to `float_type` if given."""
    if isinstance(batch, torch.Tensor):
        # Only a copy from pinned memory is asynchronous.
        if device.type == "cuda" and batch.is_cpu:
            batch = batch.pin_memory()
        batch = batch.to(device, non_blocking=device.type == "cuda")
        return batch.to(float_type) if float_type and batch.is_floating_point() else batch
    if isinstance(batch, Mapping):
        return {key: to_device(value, device, float_type) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [to_device(item, device, float_type) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
