"""Shows the progress of a training run on standard error."""

from __future__ import annotations

import sys
from collections.abc import Callable

from tqdm import tqdm

from zdoctor.launch.events import Event
from zdoctor.model.training import format_loss


class ProgressDisplay:
    """Turns the ranks' events into a progress bar on a terminal, or into lines in a log."""

    def __init__(self, steps: range, log: Callable[[str], None], show_bar: bool) -> None:
        self.is_training = False
        self._log, self._log_every = log, max(len(steps) // 10, 1)
        self._bar = tqdm(
            initial=steps.start - 1,
            total=steps.stop - 1,
            unit="step",
            file=sys.stderr,
            disable=None if show_bar else True,
        )

    def __enter__(self) -> ProgressDisplay:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "phase" and event["name"] == "training" and not self.is_training:
            self.is_training = True
            if not self._bar.disable:
                # Leave the set-up time out of the estimate of the remaining time.
                self._bar.unpause()
        elif kind == "step":
            unit = "tokens" if "tokens_per_s" in event else "samples"
            status = f"loss {event['loss']:.4f}, {event[f'{unit}_per_s']:,} {unit}/s"
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
            # Without a terminal there is no bar, so log a line at each tenth of the run.
            if self._bar.disable and event["step"] % self._log_every == 0:
                self._log(f"step {event['step']}: {status}")
        elif kind == "validation":
            loss = event["validation_loss"]
            self._log_above_bar(f"step {event['step']}: validation loss {format_loss(loss)}")
        elif kind == "note" and event["rank"] == 0:
            self._log_above_bar(event["message"])

    def _log_above_bar(self, text: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            self._log(text)
