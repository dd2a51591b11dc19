"""Build the user's callbacks, and distinguish their own errors from those that the probe causes."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from zdoctor.instrument.recorders.checkpoint_state import Unsavable
from zdoctor.instrument.write_guard import BlockedByGuard, WriteGuard
from zdoctor.launch.events import emit
from zdoctor.model.object_spec import Call, Missing
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.probes.adapters import instantiate

_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")
# Substrings of the names of the trainer's parts that the probe replaces.
_REPLACED_PARTS = (
    *("model", "module", "batch", "output", "loader", "dataset", "metrics", "logs", "logger"),
    *("tokenizer", "processing", "kwargs", "hparams", "log_history", "optimizers"),
)
_PLAIN_BASES = {"Callback", "TrainerCallback", "ExportableState"}
_SAFE_ARGUMENTS = {"self", "trainer", "state", "control", "state_dict", "checkpoint", "stage"}


class UserCallbacks:
    """Builds the callbacks of a `TrainerSpec` behind a write guard.

    Creating one changes `sys.path` and the working directory of the process.
    """

    def __init__(self, spec: TrainerSpec, output: Path) -> None:
        self._specs = dict(enumerate(spec.callbacks))
        # Keyed like `_specs`, by the callback's index in the `TrainerSpec`.
        self._instances: dict[int, Any] = {}
        self._is_building = False
        sys.path[:] = [*spec.folders[1::-1], *sys.path, *spec.folders[2:]]
        self._write_guard = WriteGuard(
            output / "working-directory", spec.folders[0], self._is_watched
        )

    def build_all(self) -> list[Any]:
        return [self._build(number) for number in self._specs]

    def build_available(self) -> list[Any]:
        """Build the remaining callbacks, and leave out each one that cannot be built."""
        self._instances.clear()
        for number in list(self._specs):
            try:
                self._build(number)
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                self._leave_out(
                    number, f"it could not be created in the probe ({_describe_error(error)})"
                )
        return [*self._instances.values()]

    def drop_if_incompatible(self, error: BaseException) -> bool:
        """Leave out the callback that raised `error` if the probe may be the cause.

        Returns whether a callback was left out.
        """
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        number = next(self._callbacks_on_stack(reversed(frames)), None)
        if number is None or isinstance(error, Unsavable):
            return False
        if isinstance(error, BlockedByGuard):
            self._leave_out(number, str(error))
        elif isinstance(error, OSError | ImportError | NameError) or not self._is_self_contained(
            number
        ):
            self._leave_out(number, f"with the probe's model it raises {_describe_error(error)}")
        return number not in self._specs

    def _build(self, number: int) -> Any:
        self._is_building = True
        try:
            instance = self._instances[number] = instantiate.build(
                self._specs[number], self._write_guard.redirect_path
            )
        finally:
            self._is_building = False
        return instance

    def _leave_out(self, number: int, why: str) -> None:
        del self._specs[number]
        self._instances.pop(number, None)
        emit("left-out", number=number, message=why)

    def _is_watched(self) -> bool:
        """Return whether the code of a user's callback is running, so that the guard applies."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        user_frames = (
            frame
            for frame in frames
            if not _is_framework_module(frame.f_globals.get("__name__", ""))
        )
        return self._is_building or next(self._callbacks_on_stack(user_frames), None) is not None

    def _callbacks_on_stack(self, frames: Iterable[FrameType]) -> Iterator[int]:
        """Yield the index of each callback that has a method among `frames`.

        Callbacks also match by class, because Transformers creates new instances when it resumes.
        """
        for frame in frames:
            if "self" in frame.f_code.co_varnames[:1]:
                owner = frame.f_locals.get("self")
                yield from (n for n, instance in self._instances.items() if instance is owner)
                yield from (
                    n for n, instance in self._instances.items() if type(instance) is type(owner)
                )

    def _is_self_contained(self, number: int) -> bool:
        """Return whether a callback has all its arguments and reads nothing the probe replaced."""
        user_classes = [
            c
            for c in type(self._instances[number]).__mro__[:-1]
            if not _is_framework_module(c.__module__)
        ]
        bases = {
            c.__name__ for c in type(self._instances[number]).__mro__[:-1] if c not in user_classes
        }
        if _is_incomplete(self._specs[number]) or bases - _PLAIN_BASES:
            return False
        methods = (inspect.unwrap(m) for c in user_classes for m in vars(c).values() if callable(m))
        codes = (m.__code__ for m in methods if inspect.isfunction(m) and m.__name__ != "__init__")
        return not any(map(_reads_replaced_part, codes))


def _reads_replaced_part(code: CodeType) -> bool:
    arguments = set(code.co_varnames[: code.co_argcount]) if code.co_name[:3] == "on_" else set()
    read = set(code.co_names) | set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            named = instruction.argval
            read.update(named if isinstance(named, tuple) else [named])
    read -= {"batch_idx"}
    return bool(read & (arguments - _SAFE_ARGUMENTS)) or any(
        part in name for name in read for part in _REPLACED_PARTS
    )


def _is_incomplete(spec: Call) -> bool:
    return any(isinstance(value, Missing) for value in spec.keywords.values())


def _is_framework_module(module: str) -> bool:
    return module.partition(".")[0] in _FRAMEWORKS


def _describe_error(error: BaseException) -> str:
    first = next(iter(str(error).strip().splitlines()), "")
    is_ours = isinstance(error, instantiate.Incomplete | BlockedByGuard)
    return first if is_ours else f"{type(error).__name__}: {first}"
