"""Checks a live Trainer, for `zdoctor.check(trainer, ...)` and the Preflight callbacks."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.frontends.live.convert import is_a, is_torch
from zdoctor.frontends.live.lightning import LightningReader
from zdoctor.frontends.live.locations import caller
from zdoctor.frontends.live.sources import package_of
from zdoctor.frontends.live.transformers import TransformersReader
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult
from zdoctor.model.setup import Framework, Setup
from zdoctor.model.values import Absent, Known, Location, known_or
from zdoctor.parsers.tree import NotAnalyzed

_SCRIPT_NOT_READ = (
    "a live check does not see the rest of the script or its launch command; "
    "run zdoctor check on the files to cover those"
)
_FRAMEWORKS: dict[str, Framework] = {
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
    "transformers": "transformers",
}
_PICKLE_CHECKS = {
    "lightning": "zdoctor.instrument.pickle_check.lightning",
    "transformers": "zdoctor.instrument.pickle_check.transformers",
}


def framework_of(trainer: Any) -> Framework | None:
    """Return the framework whose Trainer `trainer` is, or None for any other object."""
    packages = (package_of(cls) for cls in type(trainer).__mro__ if cls.__name__ == "Trainer")
    return next(filter(None, map(_FRAMEWORKS.get, packages)), None)


def check_live(objects: Sequence[Any], options: CheckOptions) -> CheckResult:
    """Check a Trainer that has not started. `objects` is as for `LiveCheck`."""
    live_check = LiveCheck(objects, caller(), options)
    live_check.read(is_running=False)
    live_check.check_saving(is_running=False)
    return live_check.result()


class LiveCheck:
    """One check of a live Trainer: call `read`, then `check_saving`, then `report`.

    `objects` holds the Trainer, followed by the model and the data if the Trainer does not have
    them. `at` is the location that findings fall back on.
    """

    def __init__(self, objects: Sequence[Any], at: Location, options: CheckOptions) -> None:
        self._framework, self._trainer, self._model, self._data = _unpack(objects)
        self._checker = Checker(options)
        self._workspace = self._checker.new_workspace()
        self.setup = Setup(self._framework, at)
        self.reader: LightningReader | TransformersReader
        if self._framework == "lightning":
            self.reader = LightningReader(at, self._workspace)
        else:
            self.reader = TransformersReader(at, self._workspace, self._trainer)
        self._pickle_check = import_module(_PICKLE_CHECKS[self._framework])

    def read(self, is_running: bool) -> None:
        """Build `self.setup` from the Trainer. `is_running` is true inside `fit` or `train`."""
        self._workspace.kinds[self.reader.at.path] = "python"
        self._workspace.unchecked[self.reader.at.path] = _SCRIPT_NOT_READ
        # If the settings cannot be read, the checkpoint can still be tested.
        self.setup.checkpoints = Known("full")
        with self._guarded("the Trainer's settings could not be read"):
            self.setup = self.reader.describe(*self._objects, is_running)
        if known_or(self.setup.spawns, False):
            with self._guarded("the objects sent to spawned ranks could not be tested"):
                sent = () if is_running else self._pickle_check.sent_to_ranks(*self._objects)
                self.setup.sent_to_ranks = self.reader.unpicklables(sent)

    def check_saving(self, is_running: bool) -> None:
        """Test-serialize the checkpoint's parts. In a running job, all ranks must call this."""
        if not isinstance(self.setup.checkpoints, Absent):
            with self._guarded("the checkpoint could not be tested"):
                attempts = [*self._pickle_check.attempts(*self._objects, is_running)]
                self.reader.update_from_save_attempts(self.setup, attempts)

    def update_from_running(self, has_same_batch: bool | None) -> None:
        """Read a Lightning job's optimizers and DataLoader, which exist by the first batch."""
        if isinstance(self.reader, LightningReader):
            with self._guarded("the running job's optimizer and DataLoader could not be read"):
                self.reader.update_from_running(self.setup, self._trainer, has_same_batch)

    def compare_output_dirs(self, folders: list[str]) -> None:
        """Compare the `output_dir` of each rank of a Transformers job."""
        if isinstance(self.reader, TransformersReader):
            self.reader.compare_output_dirs(self.setup, folders)

    def result(self) -> CheckResult:
        """Run the rules on what has been read so far."""
        setups = [self.setup, self._workspace.faults]
        for setup in setups:
            setup.releases = self._workspace.releases
        return self._checker.run(setups, self._workspace)

    @contextlib.contextmanager
    def _guarded(self, skipped: str) -> Iterator[None]:
        """Report an exception as "not checked", so that a bug in zdoctor cannot kill the job."""
        try:
            with _preserve_rng_state():
                yield
        except Exception as error:
            why = str(error) if isinstance(error, NotAnalyzed) else f"zdoctor raised {error!r}"
            unchecked, path = self._workspace.unchecked, self.reader.at.path
            unchecked[path] = f"{skipped}: {why}; {unchecked[path]}"

    @property
    def _objects(self) -> tuple[Any, Any, Any]:
        return self._trainer, self._model, self._data


def _preserve_rng_state() -> Any:
    """Return a context manager that restores the RNG state, which the user's hooks may change."""
    torch = sys.modules["torch"]
    on_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return import_module("zdoctor.instrument.randomness").preserved(device)


def _unpack(objects: Sequence[Any]) -> tuple[Framework, Any, Any, Any]:
    """Validate the arguments of `zdoctor.check`, and return (framework, trainer, model, data)."""
    trainer, model, data, *rest = [*objects, None, None]
    framework = framework_of(trainer)
    if (
        framework is None
        or any(each is not None for each in rest)
        or any(isinstance(o, str | os.PathLike) for o in objects)
    ):
        given = ", ".join(type(each).__name__ for each in objects)
        raise UsageError(
            "zdoctor.check takes either paths, or a Lightning or Transformers Trainer followed by "
            f"its model and data; it was given {given}."
        )
    if framework == "transformers":
        model = trainer.model if model is None else model
        if not is_torch(model, "Module"):
            raise UsageError(f"the model is a {type(model).__name__}, not a torch.nn.Module.")
        return framework, trainer, model, None
    model = trainer.lightning_module if model is None else model
    # Unwrap a model that torch.compile has wrapped.
    model = getattr(model, "_orig_mod", model)
    if not is_a(model, "LightningModule"):
        raise UsageError("pass the LightningModule too: zdoctor.check(trainer, model).")
    return framework, trainer, model, getattr(trainer, "datamodule", None) if data is None else data
