"""The training loop. It knows no engine by name, and probes run this very loop."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zdoctor.instrument.world import Table, World
from zdoctor.launch.events import emit
from zdoctor.model.callback import Run
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.train.callbacks import Callbacks
from zdoctor.train.checkpoint.manager import Checkpointer
from zdoctor.train.data.loader import BatchLoader, LocalBatch, Stream
from zdoctor.train.engines.base import Engine
from zdoctor.train.evaluation import evaluate
from zdoctor.train.metrics import MetricsLogger


class _Batch(NamedTuple):
    # From before it was read: a step that does not happen must leave no trace in a checkpoint.
    data_state: dict[str, Any]
    local_batch: LocalBatch
    fault: str | None
    # Waits for every rank's sizes, and for its reasons to stop.
    numbers: Callable[[], Table]


@dataclass
class Loop:
    job: TrainConfig
    world: World
    engine: Engine
    loader: BatchLoader
    validation: Stream | None
    callbacks: Callbacks
    checkpointer: Checkpointer
    metrics_logger: MetricsLogger
    run: Run
    # Set by SIGTERM.
    stop: threading.Event

    def train(self, steps: range, save_last: bool) -> str:
        """Returns why it ended: "steps", "data", "signal" or "callback". All ranks end together."""
        self.callbacks.call("on_start", self.run)
        self.callbacks.prove_savable()
        emit("phase", name="training")
        self._saved = self._validated = self.run.step
        ahead = None
        for step in steps:
            started = time.perf_counter()
            batch = ahead or self._prepare(step)
            weights, samples, tokens, *flags = batch.numbers()
            if end := self._reason_to_end(batch, sum(weights), flags):
                return self._end(end, batch.data_state, save_last)

            lr = self.engine.learning_rate(step)
            loss = self._accumulate(batch.local_batch, sum(weights))
            # The next batch is read and agreed on while the device is busy with this one.
            duties = self._post_step_hooks(step, is_last=step == steps[-1])
            ahead = None if duties or step == steps[-1] else self._prepare(step + 1)
            applied = self.engine.step(lr)

            self.run.step, self.run.lr = step, lr
            speeds = _speeds(time.perf_counter() - started, sum(samples), sum(tokens))
            self.metrics_logger.add(
                step, loss, applied, self.engine.gradient_norm, {"lr": lr, **speeds}
            )
            for duty in duties:
                duty()
        return self._end("steps", self.checkpointer.data_state(), save_last)

    def _accumulate(self, local_batch: LocalBatch, total_weight: float) -> torch.Tensor:
        """Returns this rank's part of the global batch's mean loss."""
        loss = torch.zeros((), device=self.world.device)
        for number, (batch, _, weight) in enumerate(local_batch.batches, 1):
            fraction = weight / total_weight
            mean = self.engine.accumulate(batch, fraction, last=number == len(local_batch.batches))
            # A mean over nothing is NaN.
            if weight:
                loss.add_(mean, alpha=fraction)
        return loss

    def _post_step_hooks(self, step: int, is_last: bool) -> list[Callable[[], None]]:
        """What follows the step."""
        job, duties = self.job, []
        if self.callbacks.watch_steps:
            duties.append(lambda: self._call("on_step"))
        if self.validation and (step == job.steps or _is_due(step, job.validation.every)):
            duties.append(self._validate)
        if not is_last and _is_due(step, job.checkpoint.every):
            duties.append(lambda: self._save(self.checkpointer.data_state()))
        return duties

    def _prepare(self, step: int) -> _Batch:
        data_state = self.checkpointer.data_state()
        local_batch, fault = self._read(step)
        sizes = local_batch.weight, local_batch.samples, local_batch.tokens
        flags = bool(fault), self.stop.is_set(), self.run.is_stopping, local_batch.has_run_out
        return _Batch(
            data_state, local_batch, fault, self.metrics_logger.start_exchange(*sizes, *flags)
        )

    def _read(self, step: int) -> tuple[LocalBatch, str | None]:
        """A bad sample ends the run only after the steps before it are saved."""
        try:
            return self.loader.local_batch(step), None
        except UsageError as error:
            return LocalBatch([]), str(error)
        except Exception as error:
            traceback.print_exc()
            where = f"rank {self.world.rank} could not read the batch of step {step}"
            return LocalBatch([]), f"{where}: {type(error).__name__}: {error}"

    def _reason_to_end(self, batch: _Batch, weight: float, flags: Table) -> str | UsageError | None:
        faults, *others = flags
        if any(faults):
            return UsageError(next(filter(None, self.world.collect(batch.fault))))
        for reason, by_rank in zip(("signal", "callback", "data"), others, strict=True):
            if any(by_rank):
                return reason
        if not weight > 0:
            step = self.run.step + 1
            return UsageError(f"the batch of step {step} has nothing to predict: its weight is 0.")
        return None

    def _end(self, reason: str | UsageError, data_state: dict[str, Any], save_last: bool) -> str:
        self.metrics_logger.flush()
        if reason in ("data", "callback") and self._validated != self.run.step:
            self._validate()
        if save_last and self._saved != self.run.step:
            self._save(data_state)
        if isinstance(reason, UsageError):
            raise reason
        self._call("on_end")
        return reason

    def _validate(self) -> None:
        if self.validation is None:
            return
        self.metrics_logger.flush()
        emit("phase", name="validating")
        loss = evaluate(self.engine, self.checkpointer.model, self.validation, self.world).loss
        self._validated = self.run.step
        self.run.validation_loss = torch.nan if loss is None else loss
        self.metrics_logger.record("validation", {"step": self.run.step, "validation_loss": loss})
        self._call("on_validation")
        emit("phase", name="training")

    def _save(self, data_state: dict[str, Any]) -> None:
        # A loss that is not finite raises here, before its weights replace good ones.
        self.metrics_logger.flush()
        self._saved = step = self.run.step
        for fault in self.checkpointer.save(step, data_state):
            raise UsageError(f"{fault}; step {step} was saved without that state.")
        self._call("on_checkpoint", self.checkpointer.folder.checkpoint_path(step))

    def _call(self, hook: str, *arguments: object) -> None:
        self.metrics_logger.flush()
        self.run.loss = self.metrics_logger.loss
        self.callbacks.call(hook, self.run, *arguments)


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0


def _speeds(seconds: float, samples: float, tokens: float) -> dict[str, float]:
    of_text = {"tokens_per_s": round(tokens / seconds)} if tokens else {}
    return {
        "samples_per_s": round(samples / seconds, 2),
        **of_text,
        "duration_s": round(seconds, 6),
    }
