"""Lifts the checks by which the frameworks refuse to shard on CPU ranks, and changes no more."""

import os
from importlib import import_module
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from zdoctor.model.train_config import UNSHARDED, TrainConfig, zero_stage
from zdoctor.model.trainer_spec import TrainerSpec


def patch_gpu_checks(job: TrainConfig, spec: TrainerSpec) -> None:
    if job.strategy == UNSHARDED:
        return
    if job.strategy == "fsdp1":
        patch_fsdp()
    if spec.framework == "transformers":
        patch_accelerate()
        return
    connector = import_module(f"{spec.package}.trainer.connectors.accelerator_connector")
    connector._AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    if zero_stage(job.strategy) is not None:
        patch_lightning_deepspeed(spec.package)


def patch_lightning_deepspeed(package: str) -> None:
    strategy: Any = import_module(f"{package}.strategies.deepspeed")
    strategy.CUDAAccelerator = import_module(f"{package}.accelerators").CPUAccelerator
    strategy._validate_device_index_selection = lambda devices: None
    # Lightning passes a GPU's index here.
    force(import_module("deepspeed"), "initialize", args=None)


def patch_fsdp() -> None:
    force(FullyShardedDataParallel, "__init__", device_id=torch.device("cpu"))
    real = FullyShardedDataParallel.set_state_dict_type

    def set_state_dict_type(*given: Any, **named: Any) -> Any:
        # Moving a full state to the host frees it, where it is on the host already.
        for each in (*given, *named.values()):
            if hasattr(each, "offload_to_cpu"):
                each.offload_to_cpu = False
        return real(*given, **named)

    setattr(FullyShardedDataParallel, "set_state_dict_type", staticmethod(set_state_dict_type))  # noqa: B010


def patch_accelerate() -> None:
    """It turns FSDP on only for what it takes to be several GPUs."""
    state = import_module("accelerate.state")
    prepare, start = state.PartialState._prepare_backend, state.AcceleratorState.__init__

    def prepare_backend(self: Any, *_: Any, **__: Any) -> Any:
        prepare(self, False, False, "gloo")
        return "gloo", state.DistributedType.MULTI_CPU

    def start_state(self: Any, *given: Any, **named: Any) -> None:
        is_fsdp = os.environ.get("ACCELERATE_USE_FSDP") == "true" or named.get("fsdp_plugin")
        if is_fsdp and not self._shared_state:
            state.PartialState()._shared_state["distributed_type"] = state.DistributedType.MULTI_GPU
        start(self, *given, **named)

    state.PartialState._prepare_backend = prepare_backend
    state.AcceleratorState.__init__ = start_state


def force(owner: Any, name: str, **forced: Any) -> None:
    real = getattr(owner, name)
    setattr(owner, name, lambda *given, **named: real(*given, **{**named, **forced}))
