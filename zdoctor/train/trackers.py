"""Sends rank 0's metrics to TensorBoard, Weights & Biases and MLflow."""

from __future__ import annotations

import json
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from typing import Any, NamedTuple

from zdoctor.launch.events import emit
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.checkpoint.resume import flatten
from zdoctor.train.checkpoint.run_dir import RunDir


class _Tracker(NamedTuple):
    log: Callable[[int, dict[str, float]], object]
    close: Callable[[], object]


class Trackers:
    """The trackers that a config turns on. One that fails during the run is dropped."""

    def __init__(self, config: TrainConfig, folder: RunDir, first_step: int) -> None:
        self._open: dict[str, _Tracker] = {}
        for name, start in (("tensorboard", _tensorboard), ("wandb", _wandb), ("mlflow", _mlflow)):
            try:
                if getattr(config, name):
                    self._open[name] = start(config, folder, first_step)
            except Exception as error:
                cause = " ".join(str(error).split()).rstrip(".")
                raise UsageError(f"{name} is true, but it cannot start: {cause}.") from error

    def log(self, step: int, values: dict[str, float]) -> None:
        self._each(lambda tracker: tracker.log(step, values))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())

    def _each(self, call: Callable[[_Tracker], object]) -> None:
        for name, tracker in [*self._open.items()]:
            try:
                call(tracker)
            except Exception as error:
                del self._open[name]
                emit("note", message=f"Warning: {name} failed, and gets no more metrics: {error}")


def _tensorboard(config: TrainConfig, folder: RunDir, first_step: int) -> _Tracker:
    writer = import_module("torch.utils.tensorboard").SummaryWriter(
        folder.tensorboard, purge_step=first_step, flush_secs=10
    )
    return _Tracker(
        lambda step, values: [writer.add_scalar(*each, step) for each in values.items()],
        writer.close,
    )


def _wandb(config: TrainConfig, folder: RunDir, first_step: int) -> _Tracker:
    variables = os.environ
    identity = _run_id(folder, "wandb", lambda: uuid.uuid4().hex[:12])
    run = import_module("wandb").init(
        id=variables.get("WANDB_RUN_ID", identity),
        name=variables.get("WANDB_NAME", folder.path.name),
        dir=variables.get("WANDB_DIR", folder.path),
        resume="allow",
    )
    run.config.update(asdict(config), allow_val_change=True)
    # Its own step cannot go back, as a resumed run does.
    run.define_metric("*", step_metric="step")
    return _Tracker(lambda step, values: run.log({**values, "step": step}), run.finish)


def _mlflow(config: TrainConfig, folder: RunDir, first_step: int) -> _Tracker:
    mlflow = import_module("mlflow")
    if not mlflow.is_tracking_uri_set():
        mlflow.set_tracking_uri(f"sqlite:///{folder.path / 'mlflow.db'}")

    def create() -> str:
        run = mlflow.start_run(run_name=folder.path.name)
        mlflow.log_params({k: json.dumps(v) for k, v in flatten(asdict(config)).items()})
        return str(run.info.run_id)

    identity, client = _run_id(folder, "mlflow", create), mlflow.MlflowClient()
    client.update_run(identity, "RUNNING")

    def log(step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        metrics = [mlflow.entities.Metric(*each, now, step) for each in values.items()]
        client.log_batch(identity, metrics, synchronous=False)

    def close() -> None:
        client.set_terminated(identity)

    return _Tracker(log, close)


def _run_id(folder: RunDir, name: str, create: Callable[[], Any]) -> str:
    """Return the id of the tracker's run, which stays the same over resumes."""
    file = folder.path / f"{name}-id"
    if not (file.exists() and file.read_text()):
        file.write_text(create())
    return file.read_text()
