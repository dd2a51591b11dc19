"""`zdoctor.Trainer`, on which `train`, `evaluate` and `predict` are thin layers."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from zdoctor.api.check import Checker, CheckOptions
from zdoctor.environment import devices
from zdoctor.frontends.trainer_config.config import load_setup
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.callback import Callback
from zdoctor.model.errors import TrainingError, UsageError
from zdoctor.model.train_config import OBJECT, TrainConfig
from zdoctor.model.training import Evaluation, TrainReport
from zdoctor.reports.terminal import printable
from zdoctor.train import inference, session
from zdoctor.train.user_code import CALLBACKS, UserCode

PathLike = str | os.PathLike[str]


class Trainer:
    """The reference trainer. Its ranks are new processes, which get copies of the objects given.

    `config` is a trainer config's path, or its keys. Each object takes the place of the import
    path of the same purpose. `model`, `data` and `validation` may be functions that make them.
    """

    def __init__(
        self,
        config: PathLike | Mapping[str, Any] | None = None,
        *,
        model: Any = None,
        loss: Callable[[Any, Any], Any] | None = None,
        weight: Callable[[Any], float] | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
        data: Any = None,
        collate: Callable[[list[Any]], Any] | None = None,
        validation: Any = None,
        callbacks: Iterable[Callback] = (),
        output: PathLike | None = None,
        gpus: int | None = None,
        cpu: int | None = None,
        overrides: Sequence[str] = (),
        progress: bool = True,
    ) -> None:
        candidates = {
            "model.factory": model,
            "model.loss": loss,
            "model.weight": weight,
            "model.predict": predict,
            "data.factory": data,
            "data.collate": collate,
            "validation.factory": validation,
        }
        objects = {key: each for key, each in candidates.items() if each is not None}
        self._source = config or {} if isinstance(config, Mapping | None) else os.fspath(config)
        self._overrides = [*overrides, *(f"{key}={OBJECT}" for key in objects)]
        # A mistake in the config is named at once.
        self._load_config()

        self.callbacks = list(callbacks)
        folders, name = [os.getcwd()], "trainer"
        if isinstance(self._source, str):
            folders.append(os.path.dirname(os.path.abspath(self._source)))
            name = Path(self._source).stem
        self._code = UserCode(
            folders, {**objects, **({CALLBACKS: self.callbacks} if self.callbacks else {})}
        )
        self.output = Path("runs", name) if output is None else Path(output)
        self._gpus, self._cpu, self._progress = gpus, cpu, progress
        self._chosen_devices: devices.Devices | None = None

    @property
    def is_first_rank(self) -> bool:
        """False only in the other processes that torchrun or srun has started."""
        return self._devices().leads

    def fit(self, *, resume: bool = False, stop_at: int | None = None) -> TrainReport:
        """Afterwards each callback has the state that rank 0 saved in the last checkpoint."""
        if stop_at is not None and stop_at < 1:
            raise UsageError("stop_at must be at least 1.")
        report = session.train(
            self._load_and_check_config(),
            self._code,
            self.output,
            self._devices(),
            stop_at=stop_at,
            resume=resume,
            log=self._log,
            show_bar=self._progress,
        )
        if self.callbacks and report.checkpoint:
            import_module("zdoctor.train.callbacks").restore(self.callbacks, report.checkpoint)
        return report

    def evaluate(self, checkpoint: PathLike | None = None) -> Evaluation:
        """The loss on the validation data. `checkpoint` is one, or a run's folder."""
        folder = Path(checkpoint or self.output)
        return inference.evaluate(
            self._load_config(), self._code, folder, self._devices(), self._log
        )

    def predict(
        self,
        prompts: str | Iterable[str] | Path | None = None,
        *,
        max_new_tokens: int = 64,
        checkpoint: PathLike | None = None,
    ) -> list[Any]:
        """Each prompt's completion; a `Path` is a file of prompts. Without any, the model's output
        for each sample of the validation dataset.
        """
        with self.prediction_lines(prompts, max_new_tokens, checkpoint) as lines:
            key = "prediction" if prompts is None else "completion"
            return [json.loads(line)[key] for line in lines]

    def export(
        self, output: PathLike, *, checkpoint: PathLike | None = None, force: bool = False
    ) -> None:
        """To a `.safetensors` file, or for a Hugging Face model to a folder."""
        if self._chosen_devices is None or self._chosen_devices.leads:
            inference.export(Path(checkpoint or self.output), Path(output), force, self._log)

    @contextlib.contextmanager
    def prediction_lines(
        self,
        prompts: str | Iterable[str] | Path | None,
        most: int,
        checkpoint: PathLike | None = None,
    ) -> Iterator[Iterator[str]]:
        """As `predict`, in lines of JSON that are read from a file, however many there are."""
        if not (prompts is None or isinstance(prompts, Path)):
            prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        train_config, folder = self._load_config(), Path(checkpoint or self.output)
        with tempfile.NamedTemporaryFile("r", prefix="zdoctor-", suffix=".jsonl") as file:
            inference.predict(
                train_config,
                self._code,
                folder,
                self._devices(),
                prompts,
                most,
                Path(file.name),
                self._log,
            )
            yield iter(file)

    def _devices(self) -> devices.Devices:
        if self._chosen_devices is None:
            if missing := devices.not_installed("the trainer", ("torch", "numpy")):
                raise UsageError(missing)
            self._chosen_devices = devices.choose_or_join(self._gpus, self._cpu)
        return self._chosen_devices

    def _load_config(self) -> TrainConfig:
        return load_setup(self._source, self._overrides, Workspace(None, None, {}))[0]

    def _load_and_check_config(self) -> TrainConfig:
        """The job, once `check` has found no error in it."""
        checker = Checker(CheckOptions(self._devices().count))
        workspace = checker.new_workspace()
        train_config, setup = load_setup(self._source, self._overrides, workspace)
        train_config.split_batch(self._devices().count)
        result = checker.report([setup], workspace)
        if result.fails("error"):
            raise TrainingError(result.to_text())
        for line in result.to_text().splitlines() if result.findings else ():
            self._log(line)
        return train_config

    def _log(self, line: str) -> None:
        if self._progress and (self._chosen_devices is None or self._chosen_devices.leads):
            print(printable(line), file=sys.stderr, flush=True)
