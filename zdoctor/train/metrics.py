"""Sums each step's loss over the ranks and logs it, without waiting for the device."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import torch

from zdoctor.instrument.world import Table, World
from zdoctor.launch.events import emit
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.trackers import Trackers


class _PendingStep(NamedTuple):
    """A step whose values are being copied from the device, and are not logged yet."""

    step: int
    # This rank's part of the loss, whether the update was applied, and the gradient norm.
    numbers: torch.Tensor
    copy_done: torch.cuda.Event | None
    metrics: dict[str, Any]


class MetricsLogger:
    """Writes metrics to metrics.jsonl, to the trackers and to the supervisor, one step late.

    Reading a loss at once would block the host until the device has finished the step. So `add`
    only starts a copy, and the next `start_exchange` or `flush` logs the step. All ranks must call
    each method together. Only rank 0 writes.
    """

    def __init__(self, world: World, folder: RunDir, trackers: Trackers | None) -> None:
        self._world, self._folder, self._trackers = world, folder, trackers
        self._pending: _PendingStep | None = None
        self.loss: float | None = None
        self._file: BinaryIO | None = None
        # What the file has not taken yet, because its disk is full.
        self._unwritten = b""

    def add(
        self,
        step: int,
        loss: torch.Tensor,
        applied: bool | torch.Tensor,
        norm: float | torch.Tensor,
        metrics: dict[str, Any],
    ) -> None:
        """Queue a step for logging. `applied` is false if an overflow skipped the update."""
        # Log the previous step, unless `start_exchange` has already sent it.
        self.flush()
        numbers = torch.stack([loss, *(torch.empty_like(loss).fill_(n) for n in (applied, norm))])
        copy_done = None
        if numbers.is_cuda:
            numbers, copy_done = numbers.to("cpu", non_blocking=True), torch.cuda.Event()
            copy_done.record()
        self._pending = _PendingStep(step, numbers, copy_done, metrics)

    def start_exchange(self, *numbers: float) -> Callable[[], Table]:
        """Start gathering `numbers` from all ranks, as `World.start_gather` does.

        The pending step's loss travels in the same collective, and is logged when the returned
        function is called.
        """
        if self._pending is None:
            return self._world.start_gather(*numbers)
        (step, local_values, copy_done, metrics), self._pending = self._pending, None
        if copy_done:
            copy_done.synchronize()
        finish = self._world.start_gather(*local_values.tolist(), *numbers)
        return lambda: self._record_step(step, metrics, finish())

    def flush(self) -> None:
        """Log the pending step now, which waits for the device and for the other ranks."""
        if self._pending:
            self.start_exchange()()

    def record(self, kind: str, metrics: dict[str, Any]) -> None:
        """Write one line of metrics, and emit it as an event of type `kind`."""
        if self._world.rank != 0:
            return
        self._write(json.dumps(metrics).encode() + b"\n")
        emit(kind, **metrics)
        if self._trackers:
            values = {k: float(v) for k, v in metrics.items() if k != "step" and v is not None}
            self._trackers.log(metrics["step"], values)

    def close(self) -> None:
        for output in (self._file, self._trackers):
            if output:
                output.close()

    def _write(self, line: bytes) -> None:
        was_behind, self._unwritten = bool(self._unwritten), self._unwritten + line
        try:
            self._file = self._file or open(self._folder.metrics, "ab", buffering=0)  # noqa: SIM115
            while self._unwritten:
                self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
        except OSError as error:
            if not was_behind:
                cause = f"cannot write to {self._folder.metrics}: {error.strerror}"
                emit("note", message=f"Warning: {cause}; training goes on.")

    def _record_step(self, step: int, metrics: dict[str, Any], table: Table) -> Table:
        """Log a step from the first three rows of `table`, and return the remaining rows."""
        losses, applied, norms, *others = table
        for rank, loss in enumerate(losses):
            if not math.isfinite(loss):
                emit("non-finite", step=step, source=rank)
                raise FloatingPointError(f"the loss is {loss} at step {step} on rank {rank}")
        self.loss = sum(losses)
        if 0 < norms[0] < math.inf:
            metrics["gradient_norm"] = norms[0]
        self.record(
            "step", {"step": step, "loss": self.loss, "skipped": not all(applied), **metrics}
        )
        return others
