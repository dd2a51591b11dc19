"""What the adapters share: the model, the batches, and the events that a run must emit."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zdoctor.instrument.recorders.weights import WeightMonitor
from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import TrainConfig
from zdoctor.model.trainer_spec import TrainerSpec
from zdoctor.probes.adapters import in_force
from zdoctor.probes.worker import runs
from zdoctor.train import models
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.engines.zero_config import deepspeed_config
from zdoctor.train.metrics import MetricsLogger
from zdoctor.train.user_code import UserCode


def checkpoint_in(output: Path, step: int) -> Path:
    """Return the checkpoint of `step`: Lightning's `.ckpt` path, or Transformers' directory."""
    plain = output / f"checkpoint-{step}"
    return next(output.glob(f"{plain.name}.ckpt"), plain)


class AdapterContext:
    """The model, batches and metrics of one run under a framework's Trainer.

    An adapter calls `verify_settings` and `begin` once, `add_loss` for each micro-batch, `end_step`
    after each optimizer step, and finally `end`.
    """

    def __init__(
        self,
        config: TrainConfig,
        code: UserCode,
        world: World,
        output: Path,
        steps: range,
        spec: TrainerSpec,
        user_callbacks: list[Any],
    ) -> None:
        self.config, self.world, self.output, self.steps, self.spec = (
            config,
            world,
            output,
            steps,
            spec,
        )
        self.user_callbacks = user_callbacks
        local_batches = runs.local_batches(config, code, world, config.steps)
        self.batches = [each.batch for local_batch in local_batches for each in local_batch.batches]
        self.common_batch = runs.common_batch(config, code, world)
        if spec.framework == "transformers":
            # That Trainer treats a PeftModel in its own way, so `fit` makes one.
            self.model = runs.without_adapter(config, code)
        else:
            self.model = models.build(config, code, None)
            self.model.materialize(self.model.root)
        self.accumulation = config.split_batch(world.size)[1]
        self.resumes_from = checkpoint_in(output, steps.start - 1) if steps.start > 1 else None
        self.step = steps.start - 1
        self.validation_loss = torch.nan
        self._loss = torch.zeros((), device=world.device)
        self._metrics_logger = MetricsLogger(world, RunDir(output), None)

    def __deepcopy__(self, _: object) -> AdapterContext:
        """Share the context when a callback copies the module, as weight averaging does."""
        return self

    @property
    def block_classes(self) -> set[type[nn.Module]]:
        return {type(block) for block in self.model.blocks.values()}

    def deepspeed_config(self) -> dict[str, Any]:
        """Return the user's DeepSpeed config with the probe's batch sizes.

        The reference trainer's workarounds for DeepSpeed are removed, because the real job would
        not have them.
        """
        config, overrides = self.config, dict(self.spec.deepspeed)
        elements = sum(parameter.numel() for parameter in self.model.root.parameters())
        ds_config = deepspeed_config(config, self.world.size, elements)
        ds_config["train_micro_batch_size_per_gpu"] = 1
        ds_config["fp16"]["loss_scale"] = (
            (config.deepspeed or {}).get("fp16", {}).get("loss_scale", 0)
        )
        del ds_config["zero_allow_untested_optimizer"], ds_config["zero_force_ds_cpu_optimizer"]
        if self.spec.framework == "lightning":
            del ds_config["gradient_accumulation_steps"]
        return {**ds_config, **overrides}

    def verify_settings(
        self, wrapped: nn.Module, asked: dict[str, Any], reported: dict[str, Any]
    ) -> None:
        """Raise Unsupported unless the config and the options in `asked` are in force.

        `reported` holds the settings in force that the `wrapped` model does not show.
        """
        # On one rank, the frameworks skip DDP and turn sharding off.
        if self.world.size == 1:
            return
        config, package = self.config, self.spec.package
        in_config = {
            "strategy": config.strategy,
            "precision": config.precision,
            "offload_optimizer": config.offload.optimizer,
            "offload_param": config.offload.parameters,
        }
        release = f"{package.partition('.')[0]} {import_module(package).__version__}"
        found = in_force.engine_settings(wrapped)
        in_force.require({**in_config, **asked}, {**found, **reported}, release)

    def begin(self) -> None:
        self._monitor = WeightMonitor(self.model.network, self.world)
        emit("phase", name="training")

    def add_loss(self, loss: torch.Tensor) -> None:
        self._loss += loss.detach().float() / (self.accumulation * self.world.size)

    def end_step(self, norm: float | torch.Tensor | None, seconds: float, skipped: bool) -> None:
        self.step += 1
        lr = self._monitor.take_lr()
        metrics = {"lr": lr or 0.0, "duration_s": round(seconds, 6)}
        is_applied = lr is not None and not skipped
        self._metrics_logger.add(self.step, self._loss, is_applied, float(norm or 0), metrics)
        self._metrics_logger.flush()
        self._loss.zero_()
        if self.step == self.config.steps:
            self._monitor.report()

    def end(self) -> None:
        self._metrics_logger.close()
        if self.step != self.steps[-1]:
            raise RuntimeError(f"training ended after step {self.step} of {self.steps[-1]}")
        if self.step == self.config.steps:
            emit("replica", loss=self.validation_loss)
