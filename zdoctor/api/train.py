"""`zdoctor.Trainer`, which also implements the commands `train`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.environment import devices
from zdoctor.frontends.trainer_config.config import load_config, load_setup
from zdoctor.frontends.trainer_config.defaults import format_1_warnings
from zdoctor.model.callback import Callback
from zdoctor.model.environment import gibibytes
from zdoctor.model.errors import TrainingError, UsageError
from zdoctor.model.setup import Setup
from zdoctor.model.train_config import OBJECT, TrainConfig
from zdoctor.model.training import Evaluation, TrainReport
from zdoctor.reports import check_text
from zdoctor.reports.terminal import printable
from zdoctor.train import inference, session
from zdoctor.train.user_code import CALLBACKS, UserCode

PathLike = str | os.PathLike[str]


class Trainer:
    """Trains, evaluates and exports a model under DDP, FSDP or DeepSpeed ZeRO.

    `config` is the path of a trainer config, or a mapping of its keys. `overrides` are KEY=VALUE
    strings, as for `--set`.

    `model`, `loss`, `weight`, `predict`, `data`, `collate` and `validation` are objects that
    replace the config's import paths. The ranks are new processes and get copies of them, so the
    trained weights are in the checkpoint and not in `model`. `model`, `data` and `validation` may
    also be functions, which each rank calls to create the object.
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
        # Report a mistake in the config now, rather than in `fit`.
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
        """Whether this process has the results: under torchrun or srun, only rank 0 does."""
        return self._devices().is_main

    def fit(self, *, resume: bool = False, stop_at: int | None = None) -> TrainReport:
        """Train up to the last step or `stop_at`, from the newest checkpoint if `resume` is set.

        Afterwards, each callback has the state that rank 0 saved in the last checkpoint.
        """
        if stop_at is not None and stop_at < 1:
            raise UsageError("stop_at must be at least 1.")
        config, setup = self._load_and_check_config()
        report = session.train(
            config,
            self._code,
            self.output,
            self._devices(),
            stop_at=stop_at,
            resume=resume,
            log=self._log,
            show_bar=self._progress,
            estimate=partial(_memory_line, setup, self._devices()) if self._progress else None,
        )
        if self.callbacks and report.checkpoint:
            import_module("zdoctor.train.callbacks").restore(self.callbacks, report.checkpoint)
        return report

    def evaluate(self, checkpoint: PathLike | None = None) -> Evaluation:
        """Return the loss on the validation data.

        `checkpoint` is a checkpoint or a run's folder, and defaults to this trainer's output.
        """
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
        """Return the completion of each prompt. A `Path` is read as a file of prompts.

        Without prompts, return the model's output for each sample of the validation dataset.
        """
        with self.prediction_lines(prompts, max_new_tokens, checkpoint) as lines:
            key = "prediction" if prompts is None else "completion"
            return [json.loads(line)[key] for line in lines]

    def export(
        self,
        output: PathLike,
        *,
        checkpoint: PathLike | None = None,
        force: bool = False,
        merge: bool = False,
    ) -> None:
        """Write the weights to a `.safetensors` file, or a Hugging Face model to a folder.

        Of a run with LoRA, the folder gets the adapter, or with `merge` the whole model.
        """
        if self._chosen_devices is None or self._chosen_devices.is_main:
            inference.export(Path(checkpoint or self.output), Path(output), force, self._log, merge)

    @contextlib.contextmanager
    def prediction_lines(
        self,
        prompts: str | Iterable[str] | Path | None,
        most: int,
        checkpoint: PathLike | None = None,
    ) -> Iterator[Iterator[str]]:
        """Like `predict`, but stream the results as JSON lines from a temporary file.

        `most` is the maximum number of new tokens for each prompt.
        """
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
            if missing := devices.missing_packages_message("the trainer", ("torch", "numpy")):
                raise UsageError(missing)
            self._chosen_devices = devices.choose_or_join(self._gpus, self._cpu)
        return self._chosen_devices

    def _load_config(self) -> TrainConfig:
        return load_config(self._source, self._overrides)

    def _load_and_check_config(self) -> tuple[TrainConfig, Setup]:
        """Load the config and run `check` on it. Raise TrainingError if that finds an error."""
        checker = Checker(CheckOptions(self._devices().count))
        workspace = checker.new_workspace()
        train_config, setup = load_setup(self._source, self._overrides, workspace)
        train_config.split_batch(self._devices().count)
        result = checker.run([setup], workspace)
        if result.fails("error"):
            raise TrainingError(check_text.render(result))
        for line in check_text.render(result).splitlines() if result.findings else ():
            self._log(line)
        for line in format_1_warnings(train_config, setup):
            self._log(line)
        return train_config, setup

    def _log(self, line: str) -> None:
        if self._progress and (self._chosen_devices is None or self._chosen_devices.is_main):
            # A full disk under the job's log must not end the run.
            with contextlib.suppress(OSError):
                print(printable(line), file=sys.stderr, flush=True)


def _memory_line(setup: Setup, on: devices.Devices, config: TrainConfig) -> str:
    """Return the plan's line on memory, which comes from `zdoctor estimate`."""
    if config.model.factory:
        return "Memory: not estimated, since that needs a batch; see zdoctor estimate --model."
    given = import_module("zdoctor.estimation.options").Overrides(gpus=on.count)
    if config.model.pretrained:
        given = given._replace(model=config.model.pretrained, sequence_length=config.model.context)
    try:
        result = import_module("zdoctor.estimation.session").run_estimate(setup, given, None, False)
    except UsageError as error:
        return f"Memory: not estimated: {error}"
    line = f"Memory: up to {gibibytes(result.gpu.allocated_bytes)} of tensors on each rank"
    if on.kind == "cpu" or not result.gpu.capacity_bytes:
        return f"{line}."
    verdict = {"fits": "fits", "tight": "is tight on"}.get(result.gpu.verdict, "is too big for")
    return f"{line}, which {verdict} the {result.gpu.name}; zdoctor estimate has the details."
