"""What a user's callback is, and what it is shown. Neither needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Run:
    """The run as one rank sees it. The losses are the same on every rank."""

    rank: int
    world_size: int
    output: Path
    # The user's own module. Under FSDP and ZeRO-3 its parameters are this rank's shards.
    model: Any
    # The last step that has ended; 0 before the first.
    step: int
    loss: float | None = None
    lr: float | None = None
    validation_loss: float | None = None
    is_stopping: bool = False

    def stop(self) -> None:
        """Every rank saves and ends before the next step. One rank's call is enough."""
        self.is_stopping = True


class Callback:
    """Override any of these. Each is called on every rank, which has its own copy of the object."""

    def on_start(self, run: Run) -> None:
        """Before the first step of a run or of a resume, once the state is loaded."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step. Overriding it makes each step wait for its loss."""

    def on_validation(self, run: Run) -> None:
        """After each validation, before that step's checkpoint."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """Once the checkpoint in `path` is whole."""

    def on_end(self, run: Run) -> None:
        """After the last checkpoint, unless the run failed."""

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint keeps: tensors and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
