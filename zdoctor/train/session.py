"""Runs one `zdoctor train` from outside the ranks: validates inputs, launches and reports."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from zdoctor.environment.devices import Devices
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import TrainingError, UsageError
from zdoctor.model.train_config import UNSHARDED, TrainConfig
from zdoctor.model.training import TrainReport
from zdoctor.train import launcher, signals
from zdoctor.train.checkpoint.resume import require_resume, steps_completed
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.progress import ProgressDisplay
from zdoctor.train.text_files import is_tokenized_ahead, text_path
from zdoctor.train.user_code import UserCode

_SECTIONS = ("data", "validation")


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
    estimate: Callable[[TrainConfig], str] | None = None,
) -> TrainReport:
    """Train up to `stop_at` or the last step, and return the report.

    `estimate` returns the plan's line on memory. Raises UsageError if the run cannot start, and
    TrainingError if it fails.
    """
    folder = RunDir(output)
    with _report_write_errors(output), contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(
            launcher.new_supervisor(
                devices, folder.logs, [config.strategy], modules=_modules(config)
            )
        )
        # Under torchrun or srun, rank 0 decides the steps, and `worker.main` sends them on.
        steps, plan = range(0), list[str]()
        with launcher.broadcast_usage_errors(config, devices):
            _require_inputs(config, code)
            if devices.is_main:
                require_resume(folder, resume)
                stack.enter_context(_lock_run_dir(output))
                config, plan = planned(config, code, folder, devices, supervisor)
                completed_steps = steps_completed(folder, config, devices.count, resume, log)
                steps = range(completed_steps + 1, min(config.steps, stop_at or config.steps) + 1)
        if not (steps or devices.placement):
            return _build_report(config, folder, steps, Outcome([]), devices)
        if steps:
            where = f"{config.strategy} on {devices.description}"
            log(f"Training steps {steps[0]} to {steps[-1]}: {where}.")
            for line in plan:
                log(line)
            if estimate and config.zdoctor > 1:
                log(estimate(config))
        progress = stack.enter_context(ProgressDisplay(steps, log, show_bar and devices.is_main))
        stack.enter_context(signals.forwarded(supervisor, lambda: progress.is_training))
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
    launcher.require_packages(config, _SECTIONS)
    if not (config.data.factory or is_tokenized_ahead(config, "data")):
        text_path(config)


def _modules(config: TrainConfig) -> list[str]:
    """Return the modules to import once, and not in the plan's process and again in each rank."""
    modules = {"pretrained": config.model.pretrained, "lora": config.model.lora}
    return [f"zdoctor.train.models.{name}" for name, is_used in modules.items() if is_used]


def planned(
    config: TrainConfig, code: UserCode, folder: RunDir, devices: Devices, supervisor: Supervisor
) -> tuple[TrainConfig, list[str]]:
    """Return `config` with everything that depends on the data, and the lines of its plan."""
    lines = []
    if config.zdoctor > 1 or any(is_tokenized_ahead(config, each) for each in _SECTIONS):
        alone, task = replace(config, strategy=UNSHARDED), "zdoctor.train.plan:measure"
        arguments = {"output": folder.path.absolute(), "ranks": devices.count}
        outcome = launcher.run_task(
            supervisor, "plan", task, alone, replace(devices, kind="cpu"), code, arguments
        )
        launcher.require_finished(outcome, "Reading the data")
        [plan] = outcome.of_kind("plan")
        model = replace(config.model, context=plan["context"])
        data, lines = replace(config.data, chat=plan["is_chat"]), plan["lines"]
        config = replace(config, steps=plan["steps"], model=model, data=data)
    config = config.with_steps(config.steps)
    return config, [*lines, _rate_and_saves(config)] if config.zdoctor > 1 else lines


def _rate_and_saves(config: TrainConfig) -> str:
    optimizer, saving = config.optimizer, config.checkpoint
    warmup = "" if optimizer.scheduler else f", reached at step {optimizer.warmup_steps or 1:,}"
    every = [f"every {saving.every:,} steps"] * bool(saving.every)
    every += [f"every {saving.minutes:g} minutes"] * bool(saving.minutes)
    when = " and ".join([*every, "at the end"])
    return f"Learning rate: {optimizer.lr:g}{warmup}. Checkpoints: {when}."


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
