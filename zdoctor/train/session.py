"""One `zdoctor train`, from the first checks to the last checkpoint."""

from __future__ import annotations

import contextlib
import fcntl
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from zdoctor.environment.devices import Devices
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import TrainingError, UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.training import TrainReport
from zdoctor.train import launcher
from zdoctor.train.checkpoint.resume import steps_done
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.progress import ProgressDisplay
from zdoctor.train.text import readable, text_path
from zdoctor.train.user_code import UserCode


def train(
    job: TrainConfig,
    code: UserCode,
    output: Path,
    chosen: Devices,
    *,
    stop_at: int | None,
    resume: bool,
    say: Callable[[str], None],
    shows_bar: bool,
) -> TrainReport:
    """Raises UsageError or TrainingError unless the run ends in order."""
    folder = RunDir(output)
    with _naming_write_errors(output), contextlib.ExitStack() as stack:
        # Under torchrun or srun, the other ranks hear the plan from the first.
        steps = range(0)
        with launcher.refusing_for_all(job, chosen):
            _require_inputs(job, code)
            if chosen.leads:
                if resume and not output.is_dir():
                    raise UsageError(f"{output} is not a folder, so there is nothing to resume.")
                stack.enter_context(_sole_use(output))
                done = steps_done(folder, job, chosen.count, resume, say)
                steps = range(done + 1, min(job.steps, stop_at or job.steps) + 1)
        if not (steps or chosen.placement):
            return _report(job, folder, steps, Outcome([]), chosen)
        if steps:
            say(
                f"Training steps {steps[0]} to {steps[-1]}: {job.strategy} on {chosen.description}."
            )
        supervisor = stack.enter_context(
            launcher.new_supervisor(chosen, folder.logs, [job.strategy])
        )
        watch = stack.enter_context(ProgressDisplay(steps, say, shows_bar and chosen.leads))
        stack.enter_context(_saving_on_sigterm(supervisor, lambda: watch.is_training))
        outcome = launcher.run_ranks(
            supervisor,
            "train",
            job,
            chosen,
            folder,
            steps,
            save_last=True,
            on_event=watch.show,
            code=code,
        )
        if outcome.failure and chosen.leads and (cause := folder.abandon_staging()):
            kept, _ = folder.newest_checkpoint(verify=False)
            way_on = f"; make room, and --resume goes on from step {kept.step}" if kept else ""
            raise TrainingError(f"Training failed: cannot save to {output}: {cause}{way_on}.")
    launcher.require_finished(outcome, "Training")
    return _report(job, folder, steps, outcome, chosen)


def _require_inputs(job: TrainConfig, code: UserCode) -> None:
    launcher.require_packages(job)
    if not job.data.factory:
        text_path(job)
    if job.validation.path:
        readable("validation.path", job.validation.path)


def _report(
    job: TrainConfig, folder: RunDir, steps: range, outcome: Outcome, chosen: Devices
) -> TrainReport:
    [end, *_] = outcome.of_kind("ended") or [{"step": max(steps.start - 1, 0), "reason": "steps"}]
    validations = outcome.of_kind("validation")
    return TrainReport(
        step=end["step"],
        steps=job.steps,
        ended_by=end["reason"],
        losses=launcher.losses_of(outcome),
        validation_losses={event["step"]: event["validation_loss"] for event in validations},
        skipped_steps=sum(event["skipped"] for event in outcome.of_kind("step")),
        output=folder.path,
        checkpoint=folder.checkpoint_path(end["step"]) if end["step"] else None,
        notes=[chosen.notice] if chosen.notice else [],
    )


@contextlib.contextmanager
def _saving_on_sigterm(supervisor: Supervisor, is_training: Callable[[], bool]) -> Iterator[None]:
    """The first SIGTERM goes on to the ranks. In set-up, or a second time, it stops all."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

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
def _naming_write_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(
            f"cannot write to {error.filename or output}: {error.strerror}."
        ) from error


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
