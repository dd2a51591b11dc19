"""Seeds, saves and restores the global random number generators of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def seed(*numbers: int, device: torch.device = CPU) -> None:
    """Seed every generator with one value derived from all of `numbers`."""
    mixed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.manual_seed(mixed)


def capture(device: torch.device = CPU) -> dict[str, Any]:
    """Return the state of every generator, using only tensors and plain data."""
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
        "cpu": torch.get_rng_state(),
    }
    return {**state, "cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def restore(state: dict[str, Any], device: torch.device = CPU) -> None:
    """Set every generator to a state that `capture` returned."""
    name, keys, *rest = state["numpy"]
    random.setstate(state["python"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Restore every generator on exit, so that the block does not affect later random numbers."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)
