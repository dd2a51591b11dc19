"""Runs one `zdoctor train` from outside the ranks: validates inputs, launches and reports."""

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
from zdoctor.train.checkpoint.resume import steps_completed
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.progress import ProgressDisplay
from zdoctor.train.text_files import require_readable, text_path
from zdoctor.train.user_code import UserCode


def train(
    config: TrainConfig,
    code: UserCode,
    output: Path,
    devices: Devices,
    *,
    stop_at: int | None,
    resume: bool,
    log: Callable[[str], None],
    show_bar: bool,
) -> TrainReport:
    """Train up to `stop_at` or the last step, and return the report.

    Raises UsageError if the run cannot start, and TrainingError if it fails.
    """
    folder = RunDir(output)
    with _report_write_errors(output), contextlib.ExitStack() as stack:
        # Under torchrun or srun, rank 0 decides the steps, and `worker.main` sends them on.
        steps = range(0)
        with launcher.broadcast_usage_errors(config, devices):
            _require_inputs(config, code)
            if devices.is_main:
                if resume and not output.is_dir():
                    raise UsageError(f"{output} is not a folder, so there is nothing to resume.")
                stack.enter_context(_lock_run_dir(output))
                completed_steps = steps_completed(folder, config, devices.count, resume, log)
                steps = range(completed_steps + 1, min(config.steps, stop_at or config.steps) + 1)
        if not (steps or devices.placement):
            return _build_report(config, folder, steps, Outcome([]), devices)
        if steps:
            where = f"{config.strategy} on {devices.description}"
            log(f"Training steps {steps[0]} to {steps[-1]}: {where}.")
        supervisor = stack.enter_context(
            launcher.new_supervisor(devices, folder.logs, [config.strategy])
        )
        progress = stack.enter_context(ProgressDisplay(steps, log, show_bar and devices.is_main))
        stack.enter_context(_forward_sigterm(supervisor, lambda: progress.is_training))
        outcome = launcher.run_training(
            supervisor,
            "train",
            config,
            devices,
            folder,
            steps,
            save_last=True,
            on_event=progress.show,
            code=code,
        )
        if outcome.failure and devices.is_main and (cause := folder.abandon_staging()):
            last_checkpoint, _ = folder.newest_checkpoint(verify=False)
            advice = ""
            if last_checkpoint:
                step = last_checkpoint.step
                advice = f"; free some space, then pass --resume to continue from step {step}"
            raise TrainingError(f"Training failed: cannot save to {output}: {cause}{advice}.")
    launcher.require_finished(outcome, "Training")
    return _build_report(config, folder, steps, outcome, devices)


def _require_inputs(config: TrainConfig, code: UserCode) -> None:
    launcher.require_packages(config)
    if not config.data.factory:
        text_path(config)
    if config.validation.path:
        require_readable("validation.path", config.validation.path)


def _build_report(
    config: TrainConfig, folder: RunDir, steps: range, outcome: Outcome, devices: Devices
) -> TrainReport:
    [end, *_] = outcome.of_kind("ended") or [{"step": max(steps.start - 1, 0), "reason": "steps"}]
    validations = outcome.of_kind("validation")
    return TrainReport(
        step=end["step"],
        steps=config.steps,
        ended_by=end["reason"],
        losses=launcher.step_losses(outcome),
        validation_losses={event["step"]: event["validation_loss"] for event in validations},
        skipped_steps=sum(event["skipped"] for event in outcome.of_kind("step")),
        output=folder.path,
        checkpoint=folder.checkpoint_path(end["step"]) if end["step"] else None,
        notes=[devices.notice] if devices.notice else [],
    )


@contextlib.contextmanager
def _forward_sigterm(supervisor: Supervisor, is_training: Callable[[], bool]) -> Iterator[None]:
    """Forward the first SIGTERM to the ranks, so that they save a checkpoint and stop.

    A SIGTERM during set-up, or a second one, goes to the previous handler and stops everything.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def forward(signum: int, _: object) -> None:
        signal.signal(signum, previous)
        if is_training():
            supervisor.signal_ranks(signum)
        else:
            signal.raise_signal(signum)

    previous = signal.signal(signal.SIGTERM, forward)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextlib.contextmanager
def _report_write_errors(output: Path) -> Iterator[None]:
    """Turn an OSError into a UsageError that names the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(
            f"cannot write to {error.filename or output}: {error.strerror}."
        ) from error


@contextlib.contextmanager
def _lock_run_dir(output: Path) -> Iterator[None]:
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
