"""Show a probe's progress on standard error: a bar on a terminal, and a line for each run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

from zdoctor.launch.events import Event


class Progress:
    """Prints nothing unless `shown`. `escape` makes a line safe for the terminal."""

    def __init__(self, shown: bool, escape: Callable[[str], str]) -> None:
        self._shown, self._escape = shown, escape

    def log(self, line: str) -> None:
        if self._shown:
            print(self._escape(line), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def steps(self, label: str) -> Iterator[Callable[[Event], None]]:
        """Show a progress bar, and yield the function that updates it from a rank's event."""
        with tqdm(
            desc=label,
            unit="step",
            leave=False,
            file=sys.stderr,
            disable=None if self._shown else True,
        ) as bar:

            def show(event: Event) -> None:
                if event["kind"] == "step":
                    bar.set_postfix_str(f"loss {event['loss']:.3f}", refresh=False)
                    bar.update()
                elif event["kind"] == "log":
                    bar.set_description(event["name"])
                    bar.reset()
                elif event["kind"] == "phase":
                    bar.set_postfix_str(event["name"])

            yield show
