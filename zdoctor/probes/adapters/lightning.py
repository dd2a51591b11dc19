"""Run a probe under the Trainer of `lightning.pytorch` or `pytorch_lightning`."""

from __future__ import annotations

import contextlib
import math
import os
import time
from importlib import import_module
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from zdoctor.instrument.pickle_check import unpicklable
from zdoctor.instrument.recorders import checkpoint_state
from zdoctor.launch.events import emit
from zdoctor.model.train_config import zero_stage
from zdoctor.model.trainer_spec import EPOCH_STEPS
from zdoctor.probes.adapters.base import AdapterContext
from zdoctor.probes.adapters.lightning_setup import new_optimizer, trainer_arguments
from zdoctor.probes.worker.user_model import collate
from zdoctor.train.schedule import learning_rate


def fit(context: AdapterContext) -> None:
    """Build the Trainer with the user's callbacks, and train or resume for `context.steps`."""
    lightning = import_module(context.spec.package)
    config, callbacks = context.config, lightning.callbacks
    module = type("Probe", (_Module, lightning.LightningModule), {})(context)
    observer = type("Observer", (_Observer, callbacks.Callback), {})(context)
    probe_callbacks = [observer]
    if config.checkpoint.every:
        # A subclass, because Lightning rejects two callbacks that have the same state key.
        saver = type("ProbeCheckpoint", (callbacks.ModelCheckpoint,), {})(
            context.output,
            f"checkpoint-{config.checkpoint.every}",
            save_top_k=-1,
            every_n_epochs=config.checkpoint.every // EPOCH_STEPS,
            save_on_train_epoch_end=True,
        )
        probe_callbacks.append(saver)
    has_saver = any(
        isinstance(each, callbacks.Checkpoint)
        for each in (*context.user_callbacks, *probe_callbacks)
    )
    trainer = lightning.Trainer(
        **trainer_arguments(context, lightning),
        callbacks=[*context.user_callbacks, *probe_callbacks],
        logger=lightning.loggers.CSVLogger(os.getcwd()),
        enable_checkpointing=has_saver,
        enable_progress_bar=any(
            isinstance(each, callbacks.ProgressBar) for each in context.user_callbacks
        ),
        enable_model_summary=False,
        accumulate_grad_batches=context.accumulation,
        # No callback may end the run early.
        min_steps=context.steps[-1],
        max_epochs=config.steps // EPOCH_STEPS,
        log_every_n_steps=1,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
    )
    loading = {"weights_only": context.spec.weights_only}
    emit("phase", name="loading" if context.resumes_from else "set-up")
    trainer.fit(
        module,
        ckpt_path=context.resumes_from,
        **({} if context.spec.weights_only is None else loading),
    )
    context.end()


class _Module:
    """The probe's module. `fit` combines it with the chosen package's `LightningModule`."""

    def __init__(self: Any, context: AdapterContext) -> None:
        super().__init__()
        self.root, self._context = context.model.root, context

    def __getattr__(self: Any, name: str) -> Any:
        """Let callbacks reach the attributes of the user's model, if `--model` gave one."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or not self._context.config.model.factory:
                raise
        return getattr(self._context.model.network, name)

    def configure_model(self: Any) -> None:
        if self._context.config.strategy == "fsdp2":
            for unit in (*self._context.model.blocks.values(), self.root):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self: Any) -> Any:
        config = self._context.config
        optimizer = new_optimizer(self._context, self.trainer.model.parameters())
        if "scheduler" in (config.deepspeed or {}):
            return optimizer
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: learning_rate(config, done + 1) / config.optimizer.lr
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def train_dataloader(self: Any) -> Any:
        length = EPOCH_STEPS * self._context.accumulation
        start = self._context.step // EPOCH_STEPS * length
        return DataLoader(self._context.batches[start : start + length], collate_fn=collate)

    def val_dataloader(self: Any) -> Any:
        return DataLoader([self._context.common_batch], collate_fn=collate)  # type: ignore[arg-type]

    def training_step(self: Any, batch: Any, index: int) -> Any:
        loss = self.root(batch)
        self._context.add_loss(loss)
        self.log_dict(dict.fromkeys(["train_loss", *self._context.spec.monitored], loss.detach()))
        return loss

    def validation_step(self: Any, batch: Any, index: int) -> Any:
        loss = self.root(batch)
        self._context.validation_loss = loss.item()
        names = ["val_loss", *self._context.spec.monitored]
        self.log_dict(dict.fromkeys(names, loss), batch_size=1, sync_dist=True)
        return loss

    def on_save_checkpoint(self: Any, checkpoint: dict[str, Any]) -> None:
        """Name any unpicklable state by its path. This is the last hook before the write."""
        context, kept = self._context, checkpoint.get("callbacks", {})
        names = {
            each.state_key: f"{type(each).__name__}.state_dict()" for each in context.user_callbacks
        }
        parts = [(kept, key, names[key]) for key in names if key in kept]
        skipped_keys = ("callbacks", "state_dict", "optimizer_states")
        parts += [
            (checkpoint, k, f"checkpoint[{k!r}]") for k in checkpoint if k not in skipped_keys
        ]
        for holder, key, path in parts:
            try:
                checkpoint_state.require_savable(holder[key], path, unpicklable.dump_pickle)
            except checkpoint_state.Unsavable:
                if context.spec.saves_callbacks:
                    raise
                del holder[key]


class _Observer:
    """Reports each step and checks restored state. It runs after the user's callbacks.

    `fit` combines it with the chosen package's `Callback`.
    """

    def __init__(self, context: AdapterContext) -> None:
        self._context = context
        self._saved: dict[str, str] = {}
        self._loaded: dict[str, str] = {}
        self._started, self._norm, self._scale = time.perf_counter(), None, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"summary": self._summary()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved, self._loaded = state["summary"], self._summary()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        save = trainer.save_checkpoint

        def save_checkpoint(*given: Any, **named: Any) -> None:
            emit("phase", name="saving")
            save(*given, **named)
            emit("phase", name="training")

        trainer.save_checkpoint = save_checkpoint

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # A callback may apply its loaded state as late as this. Lightning saves only rank 0's.
        lost = checkpoint_state.first_mismatch(self._saved, self._loaded, self._summary())
        if lost and trainer.is_global_zero:
            emit("state-lost", message=lost)
        context = self._context
        asked = context.spec.options.get(context.config.strategy, {})
        context.verify_settings(trainer.model, asked, {})
        context.begin()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._scale = _loss_scale(trainer)
        if zero_stage(self._context.config.strategy) in (None, 0):
            self._norm = _gradient_norm(trainer.model)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        context = self._context
        if trainer.global_step == context.step:
            return
        if zero_stage(context.config.strategy):
            self._norm = trainer.model.get_global_grad_norm()
        before, self._started = self._started, time.perf_counter()
        context.end_step(self._norm, self._started - before, _loss_scale(trainer) < self._scale)
        trainer.should_stop |= context.step == context.steps[-1] < context.config.steps

    def _summary(self) -> dict[str, str]:
        """Summarize the state of the user's callbacks.

        Lightning's built-in callbacks are left out, because they restore some state only in the
        same directory.
        """
        found: dict[str, str] = {}
        for each in self._context.user_callbacks if self._context.spec.saves_callbacks else ():
            if "lightning" not in each.state_dict.__module__.partition(".")[0]:
                # Lightning has already called state_dict, so any error has been raised there.
                with contextlib.suppress(Exception):
                    found |= checkpoint_state.summary(
                        each.state_dict, f"{each.state_key}.state_dict()"
                    )
        return found


def _loss_scale(trainer: Any) -> float:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return float(scaler.get_scale()) if scaler else 0.0


def _gradient_norm(model: Any) -> Any:
    if isinstance(model, FullyShardedDataParallel):
        return model.clip_grad_norm_(math.inf)
    gradients = [each.grad.float() for each in model.parameters() if each.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm
