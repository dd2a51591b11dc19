"""One `zdoctor train`, from the first checks to the last checkpoint."""

from __future__ import annotations

import contextlib
import fcntl
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from zdoctor.launch.events import Event
from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job
from zdoctor.train import devices, driver
from zdoctor.train.resume import steps_done
from zdoctor.train.store import RunFolder
from zdoctor.train.text import text_path


@dataclass(frozen=True)
class Summary:
    ok: bool
    lines: list[str]


def train(
    job: Job,
    output: Path,
    *,
    gpus: int | None,
    cpu: int | None,
    stop_at: int | None,
    resume: bool,
    say: Callable[[str], None],
) -> Summary:
    if missing := devices.missing_package(job.strategy):
        raise UsageError(missing)
    text_path(job)
    chosen = devices.choose(gpus, cpu)
    job.split_batch(chosen.count)
    folder = RunFolder(output)
    if resume and not output.is_dir():
        raise UsageError(f"{output} is not a folder, so there is nothing to resume.")

    with _sole_use(output):
        done = steps_done(folder, job, chosen.count, resume, say)
        steps = range(done + 1, min(job.steps, stop_at or job.steps) + 1)
        if not steps:
            return Summary(True, [f"Nothing to do: {output} is already at step {done}."])
        say(f"Training steps {steps[0]} to {steps[-1]}: {job.strategy} on {chosen.description}.")
        with (
            chosen.supervisor(folder.logs, [job.strategy]) as supervisor,
            tqdm(initial=done, total=steps[-1], unit="step", file=sys.stderr, disable=None) as bar,
        ):

            def show(event: Event) -> None:
                if event["kind"] == "step":
                    bar.set_postfix_str(f"loss {event['loss']:.4f}", refresh=False)
                    bar.update()
                    # A job's log file gets no bar, so it gets a line now and then.
                    if bar.disable and event["step"] % max(len(steps) // 10, 1) == 0:
                        say(f"step {event['step']}: loss {event['loss']:.4f}")

            outcome = driver.run_ranks(
                supervisor, "train", job, chosen, folder, steps, save_last=True, on_event=show
            )

    if reason := driver.unsupported(outcome):
        raise UsageError(f"{reason}.")
    if outcome.failure:
        return Summary(False, [f"Training failed: {outcome.failure.detail}"])
    losses = driver.losses_of(outcome)
    lines = [
        f"Loss {losses[steps[0]]:.4f} at step {steps[0]}, "
        f"{losses[steps[-1]]:.4f} at step {steps[-1]} of {job.steps}.",
        f"Checkpoint: {folder.checkpoint_path(steps[-1])}",
        f"Metrics:    {folder.metrics}",
        f"Logs:       {folder.logs}",
    ]
    return Summary(True, [chosen.notice, *lines] if chosen.notice else lines)


@contextlib.contextmanager
def _sole_use(output: Path) -> Iterator[None]:
    """Keep a second run from writing into the same folder at the same time."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = (output / ".lock").open("w")
    except OSError as error:
        raise UsageError(f"cannot write to {output}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another zdoctor train is writing to {output}.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        yield
