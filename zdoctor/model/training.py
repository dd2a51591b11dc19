"""The results of a training run and of an evaluation."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

_ENDINGS = {
    "signal": "Saved and stopped on SIGTERM; pass --resume to continue.",
    "data": "The data ran out before the last step.",
    "callback": "A callback stopped the run.",
}


@dataclass(frozen=True)
class TrainReport:
    """The result of `Trainer.fit`. Under torchrun or srun, only rank 0's report has losses."""

    # The last completed step.
    step: int
    # The config's total number of steps.
    steps: int
    # "steps", "data", "callback" or "signal".
    ended_by: str
    # By step, for the steps that this call of `fit` ran.
    losses: dict[int, float]
    validation_losses: dict[int, float | None]
    # Steps whose update was skipped because of an overflow.
    skipped_steps: int
    output: Path
    checkpoint: Path | None
    notes: list[str]

    def to_text(self) -> str:
        if not self.losses:
            why = {
                "data": ", and its data has run out",
                "signal": ", and SIGTERM arrived before the next step",
            }
            where = f"{self.output} is already at step {self.step}"
            return f"Nothing to do: {where}{why.get(self.ended_by, '')}.\n"
        first = min(self.losses)
        lines = [*self.notes, *filter(None, [_ENDINGS.get(self.ended_by)])]
        lines.append(
            f"Loss {self.losses[first]:.4f} at step {first}, "
            f"{self.losses[self.step]:.4f} at step {self.step} of {self.steps}."
        )
        for step, loss in list(self.validation_losses.items())[-1:]:
            lines.append(f"Validation loss {format_loss(loss)} at step {step}.")
        if self.skipped_steps:
            lines.append(
                f"Skipped {self.skipped_steps} of {len(self.losses)} steps because of overflows."
            )
        lines += [
            f"Checkpoint: {self.checkpoint}",
            f"Metrics:    {self.output / 'metrics.jsonl'}",
            f"Logs:       {self.output / 'logs'}",
        ]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class Evaluation:
    """The result of `Trainer.evaluate`: a checkpoint's mean loss on the validation data."""

    step: int
    # None if the loss is not finite.
    loss: float | None
    samples: int
    # The number of predicted tokens, or None if the loss is not a mean over tokens.
    tokens: int | None

    @property
    def perplexity(self) -> float | None:
        """The exponential of a per-token loss. None for any other loss, or if it would overflow."""
        if self.tokens is None or self.loss is None or self.loss > 700:
            return None
        return math.exp(self.loss)

    def to_text(self) -> str:
        perplexity = f" (perplexity {self.perplexity:,.2f})" if self.perplexity else ""
        tokens = f" and {self.tokens:,} tokens" if self.tokens else ""
        return (
            f"Loss {format_loss(self.loss)}{perplexity} at step {self.step}, "
            f"over {self.samples:,} samples{tokens}.\n"
        )

    def to_json(self) -> str:
        return json.dumps({"schema": 1, **asdict(self), "perplexity": self.perplexity}) + "\n"


def format_loss(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
