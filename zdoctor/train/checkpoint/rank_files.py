"""What each rank saves for itself: its place in the data, its random state and its callbacks."""

import io
from pathlib import Path
from typing import Any

import torch


def write_rank_state(checkpoint: Path, rank: int, state: dict[str, Any]) -> None:
    file, buffer = _file(checkpoint, rank), io.BytesIO()
    # Torch's own writer would report a full disk as a failed assertion.
    torch.save(state, buffer)
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(buffer.getbuffer())


def rank_state(checkpoint: Path, rank: int) -> dict[str, Any] | None:
    """Before format 3 there is none, and the built-in GPT needed none."""
    if not (file := _file(checkpoint, rank)).exists():
        return None
    state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
    return state


def _file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / "ranks" / f"{rank:05d}.pt"
