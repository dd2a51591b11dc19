"""DeepSpeed, at ZeRO stage 0 to 3."""

from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from zdoctor.model.job import Job, zero_stage
from zdoctor.train.engines import zero_state
from zdoctor.train.engines.base import INITIAL_SCALE_POWER, Unsupported, new_optimizer
from zdoctor.train.saved import SavedState
from zdoctor.train.saved.zero import TAG, open_files
from zdoctor.train.world import World

_DEFAULT_BUCKET_ELEMENTS = 500_000_000


class ZeroEngine:
    def __init__(self, model: torch.nn.Module, job: Job, world: World) -> None:
        accelerator = get_accelerator()
        if (job.precision == "fp16" and not accelerator.is_fp16_supported()) or (
            job.precision == "bf16" and not accelerator.is_bf16_supported()
        ):
            hardware = "GPU" if world.device.type == "cuda" else "CPU"
            raise Unsupported(f"DeepSpeed does not support {job.precision} on this {hardware}")
        # Its shared-memory collectives for the CPU take over a minute to compile; gloo serves.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._world = world
        self._optimizer = optimizer = new_optimizer(model, job)
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=_config(model, job, world)
        )
        if zero_stage(job.strategy) == 0:
            # In half precision, stage 0 steps once on zero gradients to allocate Adam's state.
            # That shifts the bias correction, and the loss by up to 9e-2.
            optimizer.state.clear()

    def accumulate(self, batch: torch.Tensor, last: bool) -> torch.Tensor:
        loss: torch.Tensor = self.engine(batch)
        self.engine.backward(loss)
        if not last:
            # DeepSpeed counts micro-batches by this call, and updates only on the last.
            self.engine.step()
        return loss.detach()

    def step(self, lr: float) -> bool:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        self.engine.step()
        return bool(self.engine.was_step_applied())

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder), tag=TAG)

    def load(self, folder: Path) -> None:
        # DeepSpeed would unpickle anything, so the files are first read in a way that cannot.
        open_files(folder)
        loaded, _ = self.engine.load_checkpoint(str(folder), tag=TAG)
        if loaded is None:
            # DeepSpeed only logs this, and would go on with fresh weights.
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")

    def adopt(self, saved: SavedState) -> None:
        if not self.engine.zero_optimization_stage():
            zero_state.fill_whole(self.engine, self._optimizer, saved)
            return
        zero_state.fill_shards(self.engine, self._optimizer, saved, self._world)
        if saved.loss_scale:
            self.engine.optimizer.loss_scaler.cur_scale = saved.loss_scale


def _config(model: torch.nn.Module, job: Job, world: World) -> dict[str, Any]:
    micro_batch, accumulation = job.split_batch(world.size)
    # The default buckets take about 2 GB of GPU memory, however small the model is.
    elements = sum(parameter.numel() for parameter in model.parameters())
    # DeepSpeed refuses an odd size.
    bucket = min(elements + elements % 2, _DEFAULT_BUCKET_ELEMENTS)
    return {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulation,
        # Always stated: without the key, DeepSpeed 0.19.3 and later clip at 1.0.
        "gradient_clipping": job.optimizer.clip_norm,
        # SGD is not on DeepSpeed's list, though it too updates each element by itself.
        "zero_allow_untested_optimizer": job.optimizer.name == "sgd",
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": job.precision == "bf16"},
        "fp16": {
            "enabled": job.precision == "fp16",
            "initial_scale_power": INITIAL_SCALE_POWER,
            # At stage 0, DeepSpeed 0.20.3 divides the gradients by a scale that it never applied
            # to the loss. Only a fixed scale of 1 is right there; 0 makes it dynamic.
            "loss_scale": 1 if zero_stage(job.strategy) == 0 else 0,
        },
        "zero_optimization": {
            "stage": zero_stage(job.strategy),
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket // 10,
            # ZeRO-3 keeps small parameters whole by default: a tiny model would gather nothing.
            "stage3_param_persistence_threshold": 0,
            **({"offload_optimizer": {"device": "cpu"}} if job.offload.optimizer else {}),
            **({"offload_param": {"device": "cpu"}} if job.offload.parameters else {}),
        },
    }
