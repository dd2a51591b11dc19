"""Starts the trainer's ranks, sends them a task, and interprets the outcome."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from zdoctor.environment.devices import Devices, missing_package, missing_packages_message
from zdoctor.launch.events import Event
from zdoctor.launch.outcome import Outcome
from zdoctor.launch.serialization import dumps
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.errors import TrainingError, UsageError
from zdoctor.model.train_config import UNSHARDED, TrainConfig, zero_stage
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.text_files import is_tokenized_ahead
from zdoctor.train.user_code import UserCode

WORKER = "zdoctor.train.worker:main"
_TORCH_MODULES = ["zdoctor.train.worker", "torch._dynamo", "zdoctor.train.engines.native"]
# `deepspeed.initialize` imports the last two lazily, which would cost 2 s at every launch.
_DEEPSPEED_MODULES = [
    "zdoctor.train.engines.zero",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.reflow.reflow_cpu_adam",
]
# Without these, glibc never returns a gathered block's memory, so sharding would save nothing.
_MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": 1 << 20, "MALLOC_TRIM_THRESHOLD_": 1 << 26}


def new_supervisor(
    devices: Devices,
    log_dir: Path,
    strategies: Collection[str],
    deadline: float = math.inf,
    silence_s: float = math.inf,
    modules: Collection[str] = (),
    variables: Mapping[str, str] | None = None,
) -> Supervisor:
    """Return a supervisor whose ranks preload `modules` and the engines for `strategies`."""
    preload, environment = [*_TORCH_MODULES], dict(variables or {})
    if any(zero_stage(strategy) is not None for strategy in strategies):
        preload += _DEEPSPEED_MODULES
    if devices.kind == "cpu" and {"fsdp1", "fsdp2", "zero3"} & set(strategies):
        for name, size in _MALLOC_SETTINGS.items():
            environment[name] = os.environ.get(name, str(size))
    return devices.supervisor(log_dir, [*preload, *modules], deadline, silence_s, environment)


def run_training(
    supervisor: Supervisor,
    name: str,
    config: TrainConfig,
    devices: Devices,
    folder: RunDir,
    steps: range,
    *,
    save_last: bool,
    on_event: Callable[[Event], None],
    code: UserCode | None = None,
) -> Outcome:
    """Train `steps` in new processes.

    If the first step is not 1, training resumes from the checkpoint of the step before it.
    """
    if devices.is_main and steps:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.rewind_metrics(steps.start - 1)
    arguments = {"output": folder.path.absolute(), "steps": steps, "save_last": save_last}
    return run_task(
        supervisor, name, "train", config, devices, code or UserCode(), arguments, on_event
    )


def run_task(
    supervisor: Supervisor,
    name: str,
    task: str,
    config: TrainConfig,
    devices: Devices,
    code: UserCode,
    arguments: Mapping[str, Any],
    on_event: Callable[[Event], None] = lambda event: None,
) -> Outcome:
    """Run `task` on all ranks through `worker.main`, and wait for the outcome."""
    is_unsharded = config.strategy == UNSHARDED
    with tempfile.TemporaryDirectory(prefix="zdoctor-") as temp_dir:
        # A file store needs no free port, and opens none to the network.
        rendezvous = "env://" if devices.placement else str(Path(temp_dir, "store"))
        call = worker_call(task, config, devices.kind, code, arguments, Path(temp_dir))
        call["rendezvous"] = None if is_unsharded else rendezvous
        return supervisor.run(name, WORKER, call, 1 if is_unsharded else devices.count, on_event)


def worker_call(
    task: str,
    config: TrainConfig,
    kind: str,
    code: UserCode,
    arguments: Mapping[str, Any],
    folder: Path,
) -> dict[str, Any]:
    """Return the arguments of `WORKER` but the rendezvous, and write its payload to `folder`."""
    (payload := folder / "payload").write_bytes(_pickle_payload(code, arguments))
    return {"task": task, "settings": asdict(config), "device_kind": kind, "payload": str(payload)}


def _pickle_payload(code: UserCode, arguments: Mapping[str, Any]) -> bytes:
    """Pickle the user's code and the arguments. Name the object that fails, if one does."""
    if not code.objects:
        return pickle.dumps((code, arguments))
    try:
        return dumps((code, arguments))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        cause = error
    for key, value in code.objects.items():
        try:
            dumps(value)
        except (pickle.PicklingError, TypeError, AttributeError):
            raise UsageError(
                f"{key.removesuffix('.factory')} cannot be sent to the ranks ({cause}); "
                "pass a function or class that creates it, which each rank will call."
            ) from cause
    raise cause


@contextlib.contextmanager
def broadcast_usage_errors(config: TrainConfig, devices: Devices) -> Iterator[None]:
    """Send a UsageError to the other ranks of a launcher's job, then re-raise it.

    They would otherwise wait for this rank at the rendezvous.
    """
    try:
        yield
    except UsageError as error:
        if devices.placement:
            with (
                tempfile.TemporaryDirectory() as logs,
                devices.supervisor(Path(logs)) as supervisor,
            ):
                run_task(
                    supervisor,
                    "usage_error",
                    "",
                    config,
                    devices,
                    UserCode(),
                    {"usage_error": str(error)},
                )
        raise


def require_finished(outcome: Outcome, action: str) -> None:
    """Raise unless the ranks finished their task.

    A UsageError that a rank raised before any step was done stays a UsageError, as does an
    unsupported config. Any other failure is a TrainingError.
    """
    if reason := unsupported_reason(outcome):
        raise UsageError(f"{reason}.")
    for usage_error in outcome.of_kind("usage-error"):
        if outcome.of_kind("step"):
            raise TrainingError(f"{action} failed: {usage_error['message']}")
        raise UsageError(usage_error["message"])
    if outcome.failure:
        raise TrainingError(f"{action} failed: {outcome.failure.detail}")


def require_packages(config: TrainConfig, sections: Collection[str] = ()) -> None:
    """Raise UsageError if a package that `config` or the data of `sections` needs is missing."""
    required = {
        "model.pretrained": config.model.pretrained and "transformers",
        "data.tokenizer": config.data.tokenizer and "transformers",
        "model.lora": config.model.lora and "peft",
        **{name: getattr(config, name) and name for name in ("tensorboard", "wandb", "mlflow")},
        **{
            f"{section}.path": is_tokenized_ahead(config, section) and "datasets"
            for section in sections
        },
    }
    missing = (
        missing_packages_message(key, [package])
        for key, package in required.items()
        if isinstance(package, str)
    )
    for message in filter(None, (missing_package(config.strategy), *missing)):
        raise UsageError(message)


def step_losses(outcome: Outcome) -> dict[int, float]:
    """Return the training loss of each step, by step number."""
    return {event["step"]: event["loss"] for event in outcome.of_kind("step")}


def unsupported_reason(outcome: Outcome) -> str | None:
    """Return why the hardware or engine cannot run the config, if that stopped the run."""
    return next((str(event["message"]) for event in outcome.of_kind("unsupported")), None)
