"""The engine for plain torch, which is also the base of the DDP and FSDP engines."""

import contextlib
import math
from concurrent.futures import Future
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor, distribute_tensor

from zdoctor.instrument.world import World
from zdoctor.model.train_config import INITIAL_SCALE_POWER, TrainConfig
from zdoctor.train.checkpoint.readers import SavedState, distcp
from zdoctor.train.data.tensors import to_device
from zdoctor.train.engines.base import HALF_TYPES
from zdoctor.train.engines.optimization import Optimization
from zdoctor.train.models import Model


class NativeEngine:
    """An `Engine` on one device, with autocast, a GradScaler and torch.distributed.checkpoint.

    Subclasses distribute the model by overriding `wrap`.
    """

    scaler_class: type[GradScaler] = GradScaler
    writes_in_background = True

    def __init__(
        self, model: Model, config: TrainConfig, world: World, optimization: Optimization
    ) -> None:
        self.config, self.world = config, world
        self._layout, self._schedule = model.layout, optimization.learning_rate
        # The collectives of a background save must not mix with those of training.
        self._saving_group: dist.ProcessGroup | None = None
        self.half_type = HALF_TYPES.get(config.precision)
        self.gradient_norm: float | torch.Tensor = 0.0
        self.model = self.wrap(model)
        self.optimizer = optimization.new_optimizer(model)
        self.scaler = self.scaler_class(
            world.device.type,
            init_scale=2.0**INITIAL_SCALE_POWER,
            enabled=config.precision == "fp16",
        )

    def wrap(self, model: Model) -> nn.Module:
        """Materialize the model's weights, and return the module to train."""
        model.materialize(model.root)
        return model.root.to(self.world.device)

    def forward(self, batch: Any, predict: bool = False) -> Any:
        batch = to_device(batch, self.world.device)
        with torch.autocast(self.world.device.type, self.half_type, self.half_type is not None):
            return self.model(batch, predict)

    def defer_sync(self) -> contextlib.AbstractContextManager[object]:
        """Return the context for each micro-batch but the last, such as DDP's `no_sync`."""
        return contextlib.nullcontext()

    def clip(self, limit: float) -> torch.Tensor:
        """Clip the gradients to a global norm of `limit`, and return the norm before clipping."""
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def learning_rate(self, step: int) -> float:
        return self._schedule(step)

    def accumulate(self, batch: Any, fraction: float, last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self.defer_sync():
            loss: torch.Tensor = self.forward(batch)
            # The ranks' gradients are averaged, not summed.
            self.scaler.scale(loss * (fraction * self.world.size)).backward()
        return loss.detach()

    def step(self, lr: float) -> bool | torch.Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        settings = self.config.optimizer
        limit = settings.clip_value
        if limit or settings.clip_norm or settings.log_norm:
            self.scaler.unscale_(self.optimizer)
        norm = self.clip(math.inf) if limit and settings.log_norm else None
        for parameter in self.model.parameters() if limit else ():
            if parameter.grad is not None:
                parameter.grad.clamp_(-limit, limit)
        if settings.clip_norm or (settings.log_norm and norm is None):
            unclipped_norm = self.clip(settings.clip_norm or math.inf)
            norm = unclipped_norm if norm is None else norm
        if settings.log_norm and norm is not None:
            self.gradient_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        scale = self._loss_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return self._loss_scale() >= scale

    def _loss_scale(self) -> float | torch.Tensor:
        if not self.scaler.is_enabled():
            return 1.0
        # `get_scale` would wait for the device.
        return self.scaler.scale(torch.ones((), device=self.world.device))

    def infer(self, batch: Any, predict: bool = False) -> Any:
        with torch.no_grad():
            return self.forward(batch, predict)

    def save(self, folder: Path, in_background: bool) -> Future[Any] | None:
        # With what all ranks share spread over their files, each would open all of them to resume.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        options: dict[str, Any] = {"checkpoint_id": folder, "planner": planner}
        if not (in_background and self.writes_in_background and self.world.store):
            dcp.state_dict_saver.save(self._state_dict(), **options)
            return None
        self._saving_group = group = self._saving_group or dist.new_group(backend="gloo")
        writing = dcp.state_dict_saver.async_save(
            self._state_dict(), process_group=group, **options
        )
        assert isinstance(writing, Future)
        return writing

    def load(self, folder: Path) -> None:
        state, reader = self._state_dict(), distcp.SafeReader(folder)
        optimizer_state, stored = state["optimizer"]["state"], reader.metadata.state_dict_metadata
        # A parameter that never had a gradient has no state.
        for name, parameter_state in list(optimizer_state.items()):
            if any(f"optimizer.state.{name}.{key}" not in stored for key in parameter_state):
                del optimizer_state[name]
        distcp.load(state, reader)
        options = StateDictOptions(strict=not self._layout.left_out)
        set_model_state_dict(self.model, state["model"], options=options)
        self._load_optimizer_state(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])

    def load_resharded(self, saved: SavedState) -> None:
        state: dict[str, Any] = get_optimizer_state_dict(self.model, self.optimizer)
        for name in chain(*self._layout.groups.values()):
            if full := saved.optimizer_state(name):
                own = state["state"].get(name, {})
                own.update({key: _copy_local_shard(full[key], each) for key, each in own.items()})
            else:
                state["state"].pop(name, None)
        self._load_optimizer_state(state)
        if saved.loss_scale:
            self.scaler.load_state_dict({**self.scaler.state_dict(), "scale": saved.loss_scale})

    def _load_optimizer_state(self, state: dict[str, Any]) -> None:
        options = StateDictOptions(strict=False)
        set_optimizer_state_dict(self.model, self.optimizer, state, options=options)

    def _state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        for name in self._layout.left_out:
            del model[name]
        return {"model": model, "optimizer": optimizer, "scaler": self.scaler.state_dict()}


def _copy_local_shard(full: torch.Tensor, target: Any) -> Any:
    """Copy this rank's part of `full` into `target`, which may be sharded, and return it."""
    if isinstance(target, int | float):
        return full
    if isinstance(target, DTensor):
        part = distribute_tensor(full, target.device_mesh, target.placements, src_data_rank=None)
        return target.copy_(part)
    if not hasattr(target, "local_shards"):
        return target.copy_(full)
    for shard in target.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        shard.tensor.copy_(full[tuple(slice(start, start + size) for start, size in spans)])
    return target
