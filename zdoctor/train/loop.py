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
from zdoctor.train.callbacks import CallbackList
from zdoctor.train.checkpoint.manager import Checkpointer
from zdoctor.train.data.loader import BatchLoader, LocalBatch, StreamLoader
from zdoctor.train.engines.base import Engine
from zdoctor.train.evaluation import evaluate
from zdoctor.train.metrics import MetricsLogger


class _PrefetchedBatch(NamedTuple):
    # From before it was read: a step that does not happen must leave no trace in a checkpoint.
    data_state: dict[str, Any]
    local_batch: LocalBatch
    read_error: str | None
    # Waits for every rank's sizes, and for its reasons to stop.
    wait_for_ranks: Callable[[], Table]


@dataclass
class TrainingLoop:
    config: TrainConfig
    world: World
    engine: Engine
    loader: BatchLoader
    validation: StreamLoader | None
    callbacks: CallbackList
    checkpointer: Checkpointer
    metrics_logger: MetricsLogger
    run: Run
    # Set by SIGTERM.
    stop: threading.Event

    def train(self, steps: range, save_last: bool) -> str:
        """Returns why it ended: "steps", "data", "signal" or "callback". All ranks end together."""
        self.callbacks.call("on_start", self.run)
        self.callbacks.require_savable_states()
        emit("phase", name="training")
        self._last_saved_step = self._last_validated_step = self.run.step
        prefetched = None
        for step in steps:
            started = time.perf_counter()
            batch = prefetched or self._prefetch(step)
            weights, samples, tokens, *flags = batch.wait_for_ranks()
            if end := self._stop_reason(batch, sum(weights), flags):
                return self._finish(end, batch.data_state, save_last)

            lr = self.engine.learning_rate(step)
            loss = self._forward_backward(batch.local_batch, sum(weights))
            # The next batch is read and agreed on while the device is busy with this one.
            hooks = self._post_step_hooks(step, is_last=step == steps[-1])
            prefetched = None if hooks or step == steps[-1] else self._prefetch(step + 1)
            applied = self.engine.step(lr)

            self.run.step, self.run.lr = step, lr
            throughput = _throughput(time.perf_counter() - started, sum(samples), sum(tokens))
            self.metrics_logger.add(
                step, loss, applied, self.engine.gradient_norm, {"lr": lr, **throughput}
            )
            for hook in hooks:
                hook()
        return self._finish("steps", self.checkpointer.data_state(), save_last)

    def _forward_backward(self, local_batch: LocalBatch, total_weight: float) -> torch.Tensor:
        """Returns this rank's part of the global batch's mean loss."""
        loss = torch.zeros((), device=self.world.device)
        for number, (batch, _, weight) in enumerate(local_batch.batches, 1):
            fraction = weight / total_weight
            mean_loss = self.engine.accumulate(
                batch, fraction, last=number == len(local_batch.batches)
            )
            # A mean over nothing is NaN.
            if weight:
                loss.add_(mean_loss, alpha=fraction)
        return loss

    def _post_step_hooks(self, step: int, is_last: bool) -> list[Callable[[], None]]:
        """What follows the step."""
        config, hooks = self.config, []
        if self.callbacks.has_step_hook:
            hooks.append(lambda: self._run_callbacks("on_step"))
        if self.validation and (step == config.steps or _is_due(step, config.validation.every)):
            hooks.append(self._validate)
        if not is_last and _is_due(step, config.checkpoint.every):
            hooks.append(lambda: self._save_checkpoint(self.checkpointer.data_state()))
        return hooks

    def _prefetch(self, step: int) -> _PrefetchedBatch:
        data_state = self.checkpointer.data_state()
        local_batch, read_error = self._read_batch(step)
        sizes = local_batch.weight, local_batch.samples, local_batch.tokens
        flags = bool(read_error), self.stop.is_set(), self.run.is_stopping, local_batch.is_exhausted
        return _PrefetchedBatch(
            data_state, local_batch, read_error, self.metrics_logger.start_exchange(*sizes, *flags)
        )

    def _read_batch(self, step: int) -> tuple[LocalBatch, str | None]:
        """A bad sample ends the run only after the steps before it are saved."""
        try:
            return self.loader.local_batch(step), None
        except UsageError as error:
            return LocalBatch([]), str(error)
        except Exception as error:
            traceback.print_exc()
            where = f"rank {self.world.rank} could not read the batch of step {step}"
            return LocalBatch([]), f"{where}: {type(error).__name__}: {error}"

    def _stop_reason(
        self, batch: _PrefetchedBatch, weight: float, flags: Table
    ) -> str | UsageError | None:
        read_errors, *stop_flags = flags
        if any(read_errors):
            return UsageError(next(filter(None, self.world.collect(batch.read_error))))
        for reason, by_rank in zip(("signal", "callback", "data"), stop_flags, strict=True):
            if any(by_rank):
                return reason
        if not weight > 0:
            step = self.run.step + 1
            return UsageError(f"the batch of step {step} has nothing to predict: its weight is 0.")
        return None

    def _finish(self, reason: str | UsageError, data_state: dict[str, Any], save_last: bool) -> str:
        self.metrics_logger.flush()
        if reason in ("data", "callback") and self._last_validated_step != self.run.step:
            self._validate()
        if save_last and self._last_saved_step != self.run.step:
            self._save_checkpoint(data_state)
        if isinstance(reason, UsageError):
            raise reason
        self._run_callbacks("on_end")
        return reason

    def _validate(self) -> None:
        if self.validation is None:
            return
        self.metrics_logger.flush()
        emit("phase", name="validating")
        loss = evaluate(self.engine, self.checkpointer.model, self.validation, self.world).loss
        self._last_validated_step = self.run.step
        self.run.validation_loss = torch.nan if loss is None else loss
        self.metrics_logger.record("validation", {"step": self.run.step, "validation_loss": loss})
        self._run_callbacks("on_validation")
        emit("phase", name="training")

    def _save_checkpoint(self, data_state: dict[str, Any]) -> None:
        # A loss that is not finite raises here, before its weights replace good ones.
        self.metrics_logger.flush()
        self._last_saved_step = step = self.run.step
        for read_error in self.checkpointer.save(step, data_state):
            raise UsageError(f"{read_error}; step {step} was saved without that state.")
        self._run_callbacks("on_checkpoint", self.checkpointer.folder.checkpoint_path(step))

    def _run_callbacks(self, hook: str, *arguments: object) -> None:
        self.metrics_logger.flush()
        self.run.loss = self.metrics_logger.loss
        self.callbacks.call(hook, self.run, *arguments)


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0


def _throughput(seconds: float, samples: float, tokens: float) -> dict[str, float]:
    token_throughput = {"tokens_per_s": round(tokens / seconds)} if tokens else {}
    return {
        "samples_per_s": round(samples / seconds, 2),
        **token_throughput,
        "duration_s": round(seconds, 6),
    }
