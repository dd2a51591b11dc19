"""One `zdoctor train`, from the first checks to the last checkpoint."""

from __future__ import annotations

import contextlib
import fcntl
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from zdoctor.launch.events import Event
from zdoctor.launch.supervisor import Supervisor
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
    # SIGTERM ended it early, after a checkpoint.
    was_stopped: bool = False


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
        is_training = False
        with (
            chosen.supervisor(folder.logs, [job.strategy]) as supervisor,
            tqdm(initial=done, total=steps[-1], unit="step", file=sys.stderr, disable=None) as bar,
            _saving_on_sigterm(supervisor, lambda: is_training),
        ):

            def show(event: Event) -> None:
                nonlocal is_training
                if event["kind"] == "step":
                    is_training = True
                    status = f"loss {event['loss']:.4f}, {event['tokens_per_s']:,} tokens/s"
                    bar.set_postfix_str(status, refresh=False)
                    bar.update()
                    # A job's log file gets no bar, so it gets a line now and then.
                    if bar.disable and event["step"] % max(len(steps) // 10, 1) == 0:
                        say(f"step {event['step']}: {status}")

            outcome = driver.run_ranks(
                supervisor, "train", job, chosen, folder, steps, save_last=True, on_event=show
            )

    if reason := driver.unsupported(outcome):
        raise UsageError(f"{reason}.")
    if outcome.failure:
        return Summary(False, [f"Training failed: {outcome.failure.detail}"])
    losses = driver.losses_of(outcome)
    last = max(losses)
    lines = [
        f"Loss {losses[steps[0]]:.4f} at step {steps[0]}, "
        f"{losses[last]:.4f} at step {last} of {job.steps}.",
        f"Checkpoint: {folder.checkpoint_path(last)}",
        f"Metrics:    {folder.metrics}",
        f"Logs:       {folder.logs}",
    ]
    if skipped := sum(event["skipped"] for event in outcome.of_kind("step")):
        lines.insert(1, f"Overflows skipped {skipped} of {len(losses)} steps.")
    if was_stopped := last < steps[-1]:
        lines.insert(0, "Saved and stopped on SIGTERM; pass --resume to continue.")
    return Summary(True, [chosen.notice, *lines] if chosen.notice else lines, was_stopped)


@contextlib.contextmanager
def _saving_on_sigterm(supervisor: Supervisor, is_training: Callable[[], bool]) -> Iterator[None]:
    """The first SIGTERM goes on to the ranks. Before any step, or a second time, it stops all."""

    def pass_on(number: int, _: object) -> None:
        signal.signal(number, previous)
        if is_training():
            supervisor.signal_ranks(number)
        else:
            signal.raise_signal(number)

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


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
