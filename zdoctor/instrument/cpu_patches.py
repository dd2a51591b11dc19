"""Patches out the hardware checks that stop the frameworks from sharding on CPU ranks."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from zdoctor.model.versions import at_least

_CONNECTORS = {
    "fabric": ("connector", "_Connector"),
    "trainer": ("trainer.connectors.accelerator_connector", "_AcceleratorConnector"),
}


def patch_all() -> None:
    """Apply every patch, for a script whose frameworks are not known in advance."""
    allow_deepspeed_fp16(import_module("deepspeed.accelerator").get_accelerator())
    for package in ("lightning.pytorch", "lightning.fabric"):
        patch_lightning(package)
        patch_lightning_deepspeed(package)
        force(lightning_connector(package), "__init__", accelerator="cpu")
    patch_fsdp()
    patch_accelerate()


def skip_deepspeed_shm_op() -> None:
    """Make DeepSpeed use gloo, not its shared-memory op, which takes over a minute to compile.

    Nothing else reads `__compatible_ops__`, which DeepSpeed would spend 2 s filling by running the
    compiler.
    """
    ops = import_module("deepspeed").ops
    vars(ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    order_zero3_gathers(lambda: "nccl" not in torch.distributed.get_backend())


def order_zero3_gathers(is_gloo: Callable[[], bool]) -> None:
    """Make ZeRO-3 wait for each all-gather of its small parameters under gloo.

    Older releases wait only for the last. That is enough for NCCL, but gloo may finish them in any
    order, so a step now and then reads uninitialized weights.
    """
    if at_least(import_module("deepspeed").__version__, "0.19.8"):
        return
    init = import_module("deepspeed.runtime.zero.partition_parameters").Init
    original = init._allgather_params_coalesced

    def gather(self: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> None:
        for group in [[each] for each in parameters] if is_gloo() else [parameters]:
            original(self, group, *args, **kwargs)

    init._allgather_params_coalesced = gather


def allow_deepspeed_fp16(accelerator: Any) -> None:
    """Let DeepSpeed's CPU accelerator train in fp16."""
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: [torch.float32, torch.bfloat16, torch.float16]


def lightning_connector(package: str) -> Any:
    """Return the class that picks the accelerator and strategy for a Trainer or for Fabric."""
    module, name = _CONNECTORS["fabric" if package.endswith("fabric") else "trainer"]
    return getattr(import_module(f"{package}.{module}"), name)


def patch_lightning(package: str) -> None:
    """Let Lightning accept a sharded strategy without a GPU."""
    lightning_connector(package)._check_strategy_and_fallback = lambda self: None


def patch_lightning_deepspeed(package: str) -> None:
    """Let Lightning's DeepSpeedStrategy accept the CPU accelerator."""
    strategy: Any = import_module(f"{package}.strategies.deepspeed")
    strategy.CUDAAccelerator = import_module(f"{package}.accelerators").CPUAccelerator
    strategy._validate_device_index_selection = lambda devices: None
    # Lightning passes a GPU index in `args`.
    force(import_module("deepspeed"), "initialize", args=None)


def patch_fsdp() -> None:
    """Let FSDP1 wrap a model on the CPU, and save its full state there."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    force(FullyShardedDataParallel, "__init__", device_id=torch.device("cpu"))
    original = FullyShardedDataParallel.set_state_dict_type

    def set_state_dict_type(*args: Any, **kwargs: Any) -> Any:
        # Offloading a full state dict that is already on the CPU would free its memory.
        for each in (*args, *kwargs.values()):
            if hasattr(each, "offload_to_cpu"):
                each.offload_to_cpu = False
        return original(*args, **kwargs)

    setattr(FullyShardedDataParallel, "set_state_dict_type", staticmethod(set_state_dict_type))  # noqa: B010


def patch_accelerate() -> None:
    """Let Accelerate use gloo and FSDP. It enables FSDP only when it sees several GPUs."""
    state = import_module("accelerate.state")
    prepare, start = state.PartialState._prepare_backend, state.AcceleratorState.__init__

    def prepare_backend(self: Any, *_: Any, **__: Any) -> Any:
        prepare(self, False, False, "gloo")
        return "gloo", state.DistributedType.MULTI_CPU

    def start_state(self: Any, *args: Any, **kwargs: Any) -> None:
        is_fsdp = os.environ.get("ACCELERATE_USE_FSDP") == "true" or kwargs.get("fsdp_plugin")
        if is_fsdp and not self._shared_state:
            state.PartialState()._shared_state["distributed_type"] = state.DistributedType.MULTI_GPU
        start(self, *args, **kwargs)

    def set_device(self: Any) -> None:
        # Accelerate chooses "cpu:0", to which an older Trainer then fails to map its checkpoint.
        self.device = torch.device("cpu")

    state.PartialState._prepare_backend = prepare_backend
    state.PartialState.set_device = set_device
    state.AcceleratorState.__init__ = start_state


def force(owner: Any, name: str, **forced: Any) -> None:
    """Make every call of `owner.name` use these keyword arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: original(*args, **{**kwargs, **forced}))
