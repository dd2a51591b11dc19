"""The training loop. Every engine runs it, under both `zdoctor train` and `zdoctor probe`."""

from __future__ import annotations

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

# So many batches in a row with nothing to predict mean that the data has nothing.
_MAX_EMPTY_BATCHES = 1000


class _PrefetchedBatch(NamedTuple):
    """This rank's batch for a step that has not started yet."""

    local_batch: LocalBatch
    # The data state from before the batch was read. If the run stops before this step, the
    # checkpoint stores this state, so that a resume reads the batch again.
    data_state: dict[str, Any]
    read_error: str | None
    # Waits for the collective that `_prefetch` started.
    wait_for_ranks: Callable[[], Table]


class _GlobalBatch(NamedTuple):
    """A step's batch sizes and stop flags, each summed over all ranks."""

    # The number of tokens or samples that the step's loss is a mean over.
    weight: float
    samples: float
    tokens: float
    ranks_with_read_error: float
    ranks_with_sigterm: float
    ranks_stopped_by_callback: float
    ranks_out_of_data: float
    ranks_due_to_save: float


@dataclass
class TrainingLoop:
    """Trains on one rank. `worker.build_loop` builds it, and all ranks run it together.

    The loop does not wait for the device unless a hook needs it to. It prefetches the next batch
    during the current step, and logs each loss one step late. One small collective per step
    carries that loss, the next batch's size and the stop flags, so all ranks stop at the same step.
    """

    config: TrainConfig
    world: World
    engine: Engine
    loader: BatchLoader
    validation: StreamLoader | None
    callbacks: CallbackList
    checkpointer: Checkpointer
    metrics_logger: MetricsLogger
    # The state that callbacks see.
    run: Run
    # Not a threading.Event, whose lock would deadlock if a second signal interrupts the handler.
    sigterm_received: bool = False

    def train(self, steps: range, save_last: bool) -> str:
        """Run `steps`, and return why training ended: "steps", "data", "signal" or "callback".

        With `save_last`, the last completed step is saved, even if training ends early.
        """
        self.callbacks.call("on_start", self.run)
        self.callbacks.require_savable_states()
        emit("phase", name="training")
        self._last_saved_step = self._last_validated_step = self.run.step

        next_batch = None
        for step in steps:
            self._step_started = time.perf_counter()
            batch, global_batch, reason = self._next_batch(step, next_batch)
            if reason:
                return self._finish(reason, batch.data_state, save_last)
            if global_batch.ranks_due_to_save and self._last_saved_step != self.run.step:
                self._save_checkpoint(batch.data_state)

            is_last = step == steps[-1]
            hooks = self._post_step_hooks(step, is_last)
            # A hook may stop the run or save the data state, so nothing is read ahead of one.
            prefetch = not (hooks or is_last)
            next_batch = self.train_step(step, batch.local_batch, global_batch, prefetch)
            for hook in hooks:
                hook()
        return self._finish("steps", self.checkpointer.data_state(), save_last)

    def train_step(
        self, step: int, local_batch: LocalBatch, global_batch: _GlobalBatch, prefetch: bool
    ) -> _PrefetchedBatch | None:
        """Run one optimizer step and log it. With `prefetch`, return the next step's batch."""
        lr = self.engine.learning_rate(step)
        loss = self._forward_backward(local_batch, global_batch.weight)
        # The host reads the next batch while the device is still busy with the backward pass.
        next_batch = self._prefetch(step + 1) if prefetch else None
        applied = self.engine.step(lr)

        self.run.step, self.run.lr = step, lr
        metrics = {"lr": lr, **_throughput(global_batch, time.perf_counter() - self._step_started)}
        self.metrics_logger.add(step, loss, applied, self.engine.gradient_norm, metrics)
        return next_batch

    def _forward_backward(self, local_batch: LocalBatch, global_weight: float) -> torch.Tensor:
        """Accumulate gradients, and return this rank's term of the global batch's mean loss."""
        loss = torch.zeros((), device=self.world.device)
        for number, (micro_batch, _, weight) in enumerate(local_batch.batches, 1):
            fraction = weight / global_weight
            is_last = number == len(local_batch.batches)
            mean_loss = self.engine.accumulate(micro_batch, fraction, last=is_last)
            # The mean loss over zero tokens is NaN.
            if weight:
                loss.add_(mean_loss, alpha=fraction)
        return loss

    def _post_step_hooks(self, step: int, is_last: bool) -> list[Callable[[], None]]:
        """Return what is due after `step`, in order: callbacks, validation and a checkpoint."""
        config, hooks = self.config, []
        if self.callbacks.has_step_hook:
            hooks.append(lambda: self._run_callbacks("on_step"))
        if self.validation and (step == config.steps or _is_due(step, config.validation.every)):
            hooks.append(self._validate)
        # `_finish` saves the last step.
        if not is_last and _is_due(step, config.checkpoint.every):
            hooks.append(lambda: self._save_checkpoint(self.checkpointer.data_state()))
        return hooks

    def _next_batch(
        self, step: int, batch: _PrefetchedBatch | None
    ) -> tuple[_PrefetchedBatch, _GlobalBatch, str | UsageError | None]:
        """Return the batch for `step`, or why training stops. Empty batches are skipped."""
        for skipped in range(_MAX_EMPTY_BATCHES):
            batch = self._prefetch(step) if skipped or not batch else batch
            global_batch = _GlobalBatch(*map(sum, batch.wait_for_ranks()))
            if (reason := self._stop_reason(batch, global_batch)) or global_batch.weight > 0:
                return batch, global_batch, reason
            if not skipped:
                empty = (
                    f"the batch that starts at {batch.local_batch.locate()} has nothing to predict"
                )
                emit("note", message=f"Before step {step}, {empty}, and is skipped.")
        assert batch
        return batch, global_batch, UsageError(f"{empty}, and neither have the next {skipped}.")

    def _prefetch(self, step: int) -> _PrefetchedBatch:
        """Read the batch for `step`, and start exchanging its size and the stop flags."""
        data_state = self.checkpointer.data_state()
        local_batch, read_error = self._read_batch(step)
        # In the order of `_GlobalBatch`'s fields.
        wait_for_ranks = self.metrics_logger.start_exchange(
            local_batch.weight,
            local_batch.samples,
            local_batch.tokens,
            bool(read_error),
            self.sigterm_received,
            self.run.is_stopping,
            local_batch.is_exhausted,
            self.checkpointer.is_due(),
        )
        return _PrefetchedBatch(local_batch, data_state, read_error, wait_for_ranks)

    def _read_batch(self, step: int) -> tuple[LocalBatch, str | None]:
        """Return the batch for `step`, or an empty batch and the reason why it cannot be read.

        The error is not raised here, so that all ranks can first save the completed steps.
        """
        try:
            return self.loader.local_batch(step), None
        except UsageError as error:
            return LocalBatch([]), str(error)
        except Exception as error:
            traceback.print_exc()
            where = f"rank {self.world.rank} could not read the batch of step {step}"
            return LocalBatch([]), f"{where}: {type(error).__name__}: {error}"

    def _stop_reason(
        self, batch: _PrefetchedBatch, global_batch: _GlobalBatch
    ) -> str | UsageError | None:
        """Return why training must stop before this batch, if it must. All ranks agree on it."""
        # The signal comes first, since it may be what has ended a process of the dataset.
        if global_batch.ranks_with_sigterm:
            return "signal"
        if global_batch.ranks_with_read_error:
            return UsageError(next(filter(None, self.world.collect(batch.read_error))))
        if global_batch.ranks_stopped_by_callback:
            return "callback"
        if global_batch.ranks_out_of_data:
            return "data"
        return None

    def _finish(self, reason: str | UsageError, data_state: dict[str, Any], save_last: bool) -> str:
        """Validate and save the last step if that is still due, then return or raise `reason`."""
        self.metrics_logger.flush()
        if reason in ("data", "callback") and self._last_validated_step != self.run.step:
            self._validate()
        if save_last and self._last_saved_step != self.run.step:
            self._save_checkpoint(data_state, is_final=True)
        self.checkpointer.wait()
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

    def _save_checkpoint(self, data_state: dict[str, Any], is_final: bool = False) -> None:
        # A non-finite loss raises here, before its checkpoint can replace a good one.
        self.metrics_logger.flush()
        self._last_saved_step = step = self.run.step
        must_wait = is_final or self.callbacks.has_checkpoint_hook
        in_background = self.config.checkpoint.background and not must_wait
        for problem in self.checkpointer.save(step, data_state, in_background):
            self.checkpointer.wait()
            raise UsageError(f"{problem}; step {step} was saved without that state.")
        self._run_callbacks("on_checkpoint", self.checkpointer.folder.checkpoint_path(step))

    def _run_callbacks(self, hook: str, *arguments: object) -> None:
        # Callbacks see the current step's loss, so this waits for the device.
        self.metrics_logger.flush()
        self.run.loss = self.metrics_logger.loss
        self.callbacks.call(hook, self.run, *arguments)


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0


def _throughput(batch: _GlobalBatch, seconds: float) -> dict[str, float]:
    token_throughput = {"tokens_per_s": round(batch.tokens / seconds)} if batch.tokens else {}
    return {
        "samples_per_s": round(batch.samples / seconds, 2),
        **token_throughput,
        "duration_s": round(seconds, 6),
    }
