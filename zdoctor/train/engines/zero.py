"""The DeepSpeed engine."""

from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from zdoctor.instrument import cpu_patches
from zdoctor.instrument.world import World
from zdoctor.model.train_config import TrainConfig, zero_stage
from zdoctor.model.versions import at_least
from zdoctor.train.checkpoint.readers import SavedState
from zdoctor.train.checkpoint.readers.zero import SWAPPED, TAG, open_files
from zdoctor.train.data.tensors import to_device
from zdoctor.train.engines import zero_state
from zdoctor.train.engines.base import HALF_TYPES, Unsupported
from zdoctor.train.engines.optimization import Optimization
from zdoctor.train.engines.zero_config import deepspeed_config
from zdoctor.train.models import Model

cpu_patches.skip_deepspeed_shm_op()


def require_precision(config: TrainConfig, world: World) -> None:
    """Raise Unsupported if DeepSpeed cannot run `config.precision` on this device."""
    accelerator = get_accelerator()
    if (config.precision == "fp16" and not accelerator.is_fp16_supported()) or (
        config.precision == "bf16" and not accelerator.is_bf16_supported()
    ):
        hardware = "GPU" if world.device.type == "cuda" else "CPU"
        raise Unsupported(f"DeepSpeed does not support {config.precision} on this {hardware}")


def _require_working_offload(config: TrainConfig, world: World) -> None:
    """Raise Unsupported if the installed DeepSpeed would silently drop gradients."""
    version, accumulation = deepspeed.__version__, config.split_batch(world.size)[1]
    is_faulty = at_least(version, "0.15.2") and not at_least(version, "0.19")
    if is_faulty and config.strategy == "zero2" and config.offload.optimizer and accumulation > 2:
        raise Unsupported(
            f"under ZeRO-2 with optimizer offload, DeepSpeed {version} keeps the gradients of only "
            f"the first and last micro-batch of a step, and this run has {accumulation}; upgrade "
            "to 0.19, or use zero1 or zero3"
        )


class ZeroEngine:
    """An `Engine` that wraps a DeepSpeed engine at ZeRO stage 0 to 3."""

    def __init__(
        self, model: Model, config: TrainConfig, world: World, optimization: Optimization
    ) -> None:
        require_precision(config, world)
        _require_working_offload(config, world)
        self._config, self._world, self._layout = config, world, model.layout
        self._schedule = optimization.learning_rate
        self.gradient_norm: float | torch.Tensor = 0.0
        self._half_type = HALF_TYPES.get(config.precision)
        parameter_count = sum(parameter.numel() for parameter in model.root.parameters())
        ds_config = deepspeed_config(config, world.size, parameter_count)
        if zero_stage(config.strategy) == 3:
            self._partition(model, ds_config)
        else:
            model.materialize(model.root)
        self._optimizer = optimizer = optimization.new_optimizer(model)
        self.engine, *_ = deepspeed.initialize(
            model=model.root, optimizer=optimizer, config=ds_config
        )
        if zero_stage(config.strategy) == 0:
            # In half precision, stage 0 steps once on zero gradients to allocate Adam's state.
            # That shifts the bias correction, and the loss by up to 9e-2.
            optimizer.state.clear()

    def _partition(self, model: Model, ds_config: dict[str, Any]) -> None:
        """Materialize and partition one block at a time, so no rank holds the whole model."""
        deepspeed.init_distributed()
        swapper = None
        for unit in (*model.blocks.values(), model.root):
            model.materialize(unit)
            for parameter in unit.parameters():
                if self._half_type and parameter.is_floating_point():
                    parameter.data = parameter.data.to(self._half_type)
            # Given a module, `zero.Init` partitions its parameters that are not partitioned yet.
            init = deepspeed.zero.Init(unit, config_dict_or_path=ds_config, param_swapper=swapper)
            swapper = init.param_swapper
        for module in model.root.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._world.device))

    def learning_rate(self, step: int) -> float:
        scheduler = self.engine.lr_scheduler
        if scheduler is None:
            return self._schedule(step)
        # Move the scheduler to where DeepSpeed's own calls would have left it. This also holds
        # after resuming from another engine's checkpoint.
        if step > 1:
            scheduler.step(step - 2)
        return float(self.engine.optimizer.param_groups[0]["lr"])

    def accumulate(self, batch: Any, fraction: float, last: bool) -> torch.Tensor:
        loss: torch.Tensor = self.engine(to_device(batch, self._world.device, self._half_type))
        # DeepSpeed averages the gradients over the ranks and the micro-batches.
        parts = self._world.size * self.engine.gradient_accumulation_steps()
        self.engine.backward(loss * (fraction * parts))
        if not last:
            # DeepSpeed counts micro-batches by this call, and updates only on the last.
            self.engine.step()
        return loss.detach()

    def step(self, lr: float) -> bool:
        for group in self.engine.optimizer.param_groups:
            group["lr"] = lr
        logs_norm, is_sharded = self._config.optimizer.log_norm, self.engine.zero_optimization()
        if logs_norm and not is_sharded:
            # At stage 0 the gradients are full and already averaged. DeepSpeed may keep no norm.
            gradients = [p.grad.float() for p in self.engine.parameters() if p.grad is not None]
            self.gradient_norm = torch.nn.utils.get_total_norm(gradients)
        self.engine.step()
        if logs_norm and is_sharded:
            norm = self.engine.get_global_grad_norm()
            self.gradient_norm = 0.0 if norm is None else norm
        return bool(self.engine.was_step_applied())

    def infer(self, batch: Any, predict: bool = False) -> Any:
        with torch.no_grad():
            return self.engine(to_device(batch, self._world.device, self._half_type), predict)

    def save(self, folder: Path, in_background: bool) -> None:
        zero, swapped = self.engine.optimizer, {}
        # On NVMe a flat buffer is a file, and DeepSpeed records neither its name nor its length.
        if self.engine.zero_nvme_offload_optimizer():
            for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
                if zero._swappable_optimizer_subgroup(number):
                    swapped[number] = flat.ds_id, zero.fp16_partitioned_groups_flat_numel[number]
        self.engine.save_checkpoint(
            str(folder),
            tag=TAG,
            client_state={SWAPPED: swapped},
            exclude_frozen_parameters=bool(self._layout.left_out),
        )

    def load(self, folder: Path) -> None:
        # DeepSpeed would unpickle anything, so first check the files with the safe loader.
        open_files(folder, slice(self._world.rank, None, self._world.size))
        self._world.barrier()
        loaded, _ = self.engine.load_checkpoint(
            str(folder), tag=TAG, load_module_strict=not self._layout.left_out
        )
        if loaded is None:
            # DeepSpeed only logs this, and would continue with the initial weights.
            raise FileNotFoundError(f"DeepSpeed found no checkpoint in {folder}")

    def load_resharded(self, saved: SavedState) -> None:
        stage = self.engine.zero_optimization_stage()
        if stage == 0:
            zero_state.fill_stage_0(self._optimizer, self._layout, saved)
            return
        if stage == 3:
            zero_state.fill_stage_3(self.engine, self._optimizer, saved, self._world)
        else:
            zero_state.fill_stage_1_or_2(self.engine, self._optimizer, saved, self._world)
        if saved.loss_scale:
            self.engine.optimizer.loss_scaler.cur_scale = saved.loss_scale
