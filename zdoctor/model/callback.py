"""The base class of trainer callbacks, and the run state they receive. Neither needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Run:
    """The state of a training run on one rank. The losses are the same on every rank."""

    rank: int
    world_size: int
    output: Path
    # The user's own module. Under FSDP and ZeRO-3 its parameters are this rank's shards.
    model: Any
    # The last completed step, or 0 before the first.
    step: int
    loss: float | None = None
    lr: float | None = None
    validation_loss: float | None = None
    is_stopping: bool = False

    def stop(self) -> None:
        """Make every rank save and stop before the next step. A call on one rank is enough."""
        self.is_stopping = True


class Callback:
    """The base class of callbacks for `zdoctor.Trainer`. Override any of its methods.

    Every rank has its own copy of the callback, and calls each hook.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first step of a new or resumed run, after the state is loaded."""

    def on_step(self, run: Run) -> None:
        """Called after each optimizer step. Overriding it makes each step wait for its loss."""

    def on_validation(self, run: Run) -> None:
        """Called after each validation, before that step's checkpoint is saved."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """Called once the checkpoint in `path` is complete."""

    def on_end(self, run: Run) -> None:
        """Called after the last checkpoint is saved, unless the run failed."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in each checkpoint: only tensors and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
