"""The training loop. It knows no engine by name, and probes run this very loop."""

from __future__ import annotations

import threading
import time
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from zdoctor.launch.events import emit
from zdoctor.model.callback import Run
from zdoctor.model.errors import UsageError
from zdoctor.model.job import Job
from zdoctor.train.callbacks import Callbacks
from zdoctor.train.checkpointing import Checkpointer
from zdoctor.train.data.feed import Feed, Share, Stream
from zdoctor.train.engines.base import Engine
from zdoctor.train.evaluation import evaluate
from zdoctor.train.meter import Meter
from zdoctor.train.world import World


@dataclass
class Loop:
    job: Job
    world: World
    engine: Engine
    feed: Feed
    validation: Stream | None
    callbacks: Callbacks
    checkpointer: Checkpointer
    meter: Meter
    run: Run
    # Set by SIGTERM.
    stop: threading.Event

    def train(self, steps: range, save_last: bool) -> str:
        """Returns why it ended: "steps", "data", "signal" or "callback". All ranks end together."""
        job, run = self.job, self.run
        self.callbacks.call("on_start", run)
        self.callbacks.prove_savable()
        emit("phase", name="training")
        saved = validated = run.step
        end = None
        for step in steps:
            # A step that does not happen must leave no trace in the checkpoint.
            place = self.checkpointer.place()
            if end := self._step(step):
                break
            if self.callbacks.watch_steps:
                self._call("on_step")
            if self.validation and (step == job.steps or _is_due(step, job.validation.every)):
                validated = self._validate(self.validation)
            if step != steps[-1] and _is_due(step, job.checkpoint.every):
                saved = self._save(self.checkpointer.place())

        self.meter.flush()
        if self.validation and end in ("data", "callback") and validated != run.step:
            self._validate(self.validation)
        if save_last and saved != run.step:
            self._save(place if end else self.checkpointer.place())
        if isinstance(end, UsageError):
            raise end
        self._call("on_end")
        return end or "steps"

    def _step(self, step: int) -> str | UsageError | None:
        """One optimizer step, or the reason why no rank takes it."""
        started = time.perf_counter()
        share, fault = self._read(step)
        # The step's one exchange of the trainer's own.
        weights, samples, tokens, *flags = self.meter.exchange(
            *(share.weight, share.samples, share.tokens),
            *(bool(fault), self.stop.is_set(), self.run.is_stopping, share.has_run_out),
        )
        for flag, reason in zip(flags, ("fault", "signal", "callback", "data"), strict=True):
            if any(flag):
                return self._shared(fault) if reason == "fault" else reason
        if not (total := sum(weights)) > 0:
            return UsageError(f"the batch of step {step} has nothing to predict: its weight is 0.")

        lr = self.engine.learning_rate(step)
        loss = torch.zeros((), device=self.world.device)
        for number, (batch, _, weight) in enumerate(share.batches, 1):
            mean = self.engine.accumulate(batch, weight / total, number == len(share.batches))
            # A mean over nothing is NaN.
            if weight:
                loss.add_(mean, alpha=weight / total)
        applied = self.engine.step(lr)

        seconds = time.perf_counter() - started
        metrics = {"lr": lr, "samples_per_s": round(sum(samples) / seconds, 2)}
        if any(tokens):
            metrics["tokens_per_s"] = round(sum(tokens) / seconds)
        self.meter.add(step, loss, applied, {**metrics, "duration_s": round(seconds, 6)})
        self.run.step, self.run.lr = step, lr
        return None

    def _read(self, step: int) -> tuple[Share, str | None]:
        """A bad sample ends the run only after the steps before it are saved."""
        try:
            return self.feed.share(step), None
        except UsageError as error:
            return Share([]), str(error)
        except Exception as error:
            traceback.print_exc()
            where = f"rank {self.world.rank} could not read the batch of step {step}"
            return Share([]), f"{where}: {type(error).__name__}: {error}"

    def _shared(self, fault: str | None) -> UsageError:
        return UsageError(next(filter(None, self.world.collect(fault))))

    def _validate(self, stream: Stream) -> int:
        self.meter.flush()
        emit("phase", name="validating")
        result = evaluate(self.engine, self.checkpointer.model, stream, self.world)
        self.run.validation_loss = torch.nan if result.loss is None else result.loss
        self.meter.record("validation", {"step": self.run.step, "validation_loss": result.loss})
        self._call("on_validation")
        emit("phase", name="training")
        return self.run.step

    def _save(self, place: dict[str, Any]) -> int:
        # A loss that is not finite raises here, before its weights replace good ones.
        self.meter.flush()
        for fault in self.checkpointer.save(self.run.step, place):
            raise UsageError(f"{fault}; step {self.run.step} was saved without that state.")
        self._call("on_checkpoint", self.checkpointer.folder.checkpoint_path(self.run.step))
        return self.run.step

    def _call(self, hook: str, *arguments: object) -> None:
        self.meter.flush()
        self.run.loss = self.meter.loss
        self.callbacks.call(hook, self.run, *arguments)


def _is_due(step: int, every: int) -> bool:
    return bool(every) and step % every == 0
