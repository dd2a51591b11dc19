"""The probe's tasks under the reference trainer: train, and reopen a checkpoint."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch

from zdoctor.instrument.recorders.weights import WeightMonitor
from zdoctor.instrument.world import World
from zdoctor.launch.events import emit
from zdoctor.model.train_config import LoraSettings, TrainConfig
from zdoctor.train import evaluation, models, worker
from zdoctor.train.checkpoint.readers import open_state
from zdoctor.train.checkpoint.run_dir import RunDir
from zdoctor.train.data import LoaderFactory
from zdoctor.train.data.loader import LocalBatch
from zdoctor.train.engines.base import Engine
from zdoctor.train.engines.native import NativeEngine
from zdoctor.train.user_code import UserCode


def train(
    config: TrainConfig,
    code: UserCode,
    world: World,
    output: Path,
    steps: range,
    lrs: list[float | None] | None = None,
    gradient_scale: float = 1.0,
) -> None:
    """Train for `steps`, then report each rank's loss on a common batch.

    `lrs` replays the learning rates of another run, with None for each update that it skipped.
    `gradient_scale` multiplies the gradients of such a replay.
    """
    loop = worker.build_loop(config, code, world, output, steps)
    monitor = WeightMonitor(loop.run.model, world)
    if lrs:
        assert isinstance(loop.engine, NativeEngine)
        loop.engine = cast(Engine, _ScheduleReplayEngine(loop.engine, lrs, gradient_scale))
    with contextlib.closing(loop.metrics_logger):
        loop.train(steps, save_last=False)
    emit("phase", name="comparing replicas")
    monitor.report()
    with evaluation.eval_mode(loop.checkpointer.model, world):
        emit("replica", loss=loop.engine.infer(common_batch(config, code, world)).item())


class _ScheduleReplayEngine:
    """Wraps an engine to replay another run's learning rates and skipped updates."""

    def __init__(self, engine: NativeEngine, lrs: list[float | None], scale: float) -> None:
        self._engine, self._lrs, self._scale = engine, lrs, scale

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def learning_rate(self, step: int) -> float:
        self._lr = self._lrs[step - 1]
        return self._lr or 0.0

    def accumulate(self, batch: Any, fraction: float, last: bool) -> torch.Tensor:
        return self._engine.accumulate(batch, fraction * self._scale, last)

    def step(self, lr: float) -> bool | torch.Tensor:
        if self._lr is None:
            self._engine.optimizer.zero_grad()
            return False
        return self._engine.step(lr)


def reopen(config: TrainConfig, code: UserCode, world: World, output: Path, steps: range) -> None:
    """Merge, evaluate and resume a checkpoint on one rank.

    The merged file and the evaluation each report their loss on the batch of the next step.
    """
    checkpoint = RunDir(output).checkpoint(steps.start - 1)
    local_batch = local_batches(config, code, world, steps.start)[-1]
    emit("phase", name="merging")
    if config.model.lora:
        with tempfile.TemporaryDirectory(dir=output) as folder:
            import_module("zdoctor.train.checkpoint.export").export_adapter(
                checkpoint, Path(folder)
            )
            report_adapter(config, code, local_batch, Path(folder))
    elif find_spec("safetensors"):
        with tempfile.TemporaryDirectory(dir=output) as folder:
            file = Path(folder, "merged.safetensors")
            import_module("zdoctor.train.checkpoint.export").export(checkpoint, file)
            report_merged(
                config, code, local_batch, import_module("safetensors.torch").load_file(file)
            )
    else:
        saved = open_state(checkpoint)
        report_merged(config, code, local_batch, {name: saved.weight(name) for name in saved.names})

    loop = worker.build_loop(config, code, world, output, steps)
    emit("phase", name="evaluating")
    with evaluation.eval_mode(loop.checkpointer.model, world):
        emit("evaluated", loss=_mean_loss(loop.engine.infer, local_batch))
    loop.train(steps, save_last=False)


def report_merged(
    config: TrainConfig,
    code: UserCode,
    local_batch: LocalBatch,
    weights: Mapping[str, torch.Tensor],
) -> None:
    """Load `weights` into an unwrapped CPU model, and report its loss on `local_batch`.

    The names in `weights` may have any prefix.
    """
    model = models.build(config, code, None)
    model.materialize(model.root)
    names = sorted(weights, key=len)
    with torch.no_grad():
        for key, tensor in model.network.state_dict().items():
            # A file may keep only one name of tied weights. A missing weight shows in the loss.
            if name := next((n for n in names if f".{n}".endswith(f".{key}")), None):
                tensor.copy_(weights[name])
    if not config.model.lora:
        emit("merged", loss=_mean_loss(model.root, local_batch))
        return
    lora = import_module("zdoctor.train.models.lora")
    with tempfile.TemporaryDirectory() as folder:
        lora.save_config(model.network, Path(folder))
        tensors = lora.in_peft_names(model.network.state_dict())
        import_module("safetensors.torch").save_file(tensors, Path(folder, lora.WEIGHTS))
        report_adapter(config, code, local_batch, Path(folder))


def report_adapter(
    config: TrainConfig,
    code: UserCode,
    local_batch: LocalBatch,
    folder: Path,
    is_held: bool = False,
) -> None:
    """Load the adapter in `folder` onto a new model with PEFT, and report its loss."""
    model = without_adapter(config, code)
    # The Transformers Trainer saves the adapter of a module that holds the model as `root`.
    holder = torch.nn.ModuleDict({"root": model.root}) if is_held else model.network
    import_module("zdoctor.train.models.lora").load(holder, folder)
    emit("merged", loss=_mean_loss(model.root, local_batch))


def without_adapter(config: TrainConfig, code: UserCode) -> models.Model:
    """Return the model in fp32 on the CPU, with its initial weights."""
    plain = replace(config.model, lora=LoraSettings(), frozen_dtype="fp32")
    model = models.build(replace(config, model=plain), code, None)
    model.materialize(model.root)
    return model


def local_batches(
    config: TrainConfig, code: UserCode, world: World, last_step: int
) -> list[LocalBatch]:
    """Return this rank's batches for steps 1 to `last_step`."""
    loader = LoaderFactory(config, code, world).training()
    return [loader.local_batch(step) for step in range(1, last_step + 1)]


def common_batch(config: TrainConfig, code: UserCode, world: World) -> Any:
    """Return rank 0's first micro-batch, on any rank."""
    return local_batches(config, code, replace(world, rank=0), 1)[0].batches[0].batch


def _mean_loss(infer: Callable[[Any], torch.Tensor], local_batch: LocalBatch) -> float:
    with torch.no_grad():
        parts = (
            infer(each.batch).item() * each.weight for each in local_batch.batches if each.weight
        )
        return sum(parts) / local_batch.weight
