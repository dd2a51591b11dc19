"""Plain torch on one device, and all that torch's distributed engines share with it."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

from zdoctor.model.job import Job
from zdoctor.train.engines.base import INITIAL_SCALE_POWER, new_optimizer
from zdoctor.train.saved import SavedState, distcp
from zdoctor.train.world import World

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class NativeEngine:
    scaler_class: type[GradScaler] = GradScaler

    def __init__(self, model: nn.Module, job: Job, world: World) -> None:
        self.job, self.world = job, world
        self.half_type = _HALF_TYPES.get(job.precision)
        self.clip_norm = job.optimizer.clip_norm
        _, self.accumulation = job.split_batch(world.size)
        self.model = self.wrap(model)
        # After wrapping: FSDP replaces the parameters, and the old ones would never be used.
        self.optimizer = new_optimizer(self.model, job)
        self.scaler = self.scaler_class(
            world.device.type, init_scale=2.0**INITIAL_SCALE_POWER, enabled=job.precision == "fp16"
        )

    def wrap(self, model: nn.Module) -> nn.Module:
        return model.to(self.world.device)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.world.device.type, self.half_type, self.half_type is not None):
            loss: torch.Tensor = self.model(batch)
        return loss

    def defer_sync(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds each micro-batch but the last."""
        return contextlib.nullcontext()

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)

    def accumulate(self, batch: torch.Tensor, last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self.defer_sync():
            loss = self.forward(batch)
            self.scaler.scale(loss / self.accumulation).backward()
        return loss.detach()

    def step(self, lr: float) -> bool:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        limit = self.job.optimizer.clip_value
        if self.clip_norm or limit:
            self.scaler.unscale_(self.optimizer)
        for parameter in self.model.parameters() if limit else ():
            if parameter.grad is not None:
                parameter.grad.clamp_(-limit, limit)
        if self.clip_norm:
            self.clip()
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return self.scaler.get_scale() >= scale

    def save(self, folder: Path) -> None:
        dcp.state_dict_saver.save(self._state(), checkpoint_id=folder)

    def load(self, folder: Path) -> None:
        state = self._state()
        distcp.load(state, distcp.Reader(folder))
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.scaler.load_state_dict(state["scaler"])

    def adopt(self, saved: SavedState) -> None:
        whole: dict[str, Any] = {name: saved.optimizer_state(name) for name in saved.names}
        if any(whole.values()):
            groups = get_optimizer_state_dict(self.model, self.optimizer)["param_groups"]
            set_optimizer_state_dict(
                self.model,
                self.optimizer,
                {"state": whole, "param_groups": groups},
                options=StateDictOptions(full_state_dict=True),
            )
        if saved.loss_scale:
            self.scaler.load_state_dict({**self.scaler.state_dict(), "scale": saved.loss_scale})

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scaler": self.scaler.state_dict()}
