"""The file that each rank saves for itself: its data position, random and callback state."""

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
    """Return the state that `rank` saved.

    Returns None before format 3, where the only model was the built-in GPT, which needs none.
    """
    if not (file := _file(checkpoint, rank)).exists():
        return None
    state: dict[str, Any] = torch.load(file, "cpu", weights_only=True)
    return state


def _file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / "ranks" / f"{rank:05d}.pt"
