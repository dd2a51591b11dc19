"""Runs a rule's bad/ or good/ example on the real frameworks, inside a CPU rank.

Lightning refuses FSDP and DeepSpeed without CUDA, and DeepSpeed refuses fp16 on most CPUs. Those
hardware checks are all that is replaced. tests/test_evidence.py starts the ranks.
"""

import os
import runpy
import sys

import deepspeed
import lightning.pytorch.strategies.deepspeed as lightning_deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.distributed.fsdp import FullyShardedDataParallel

from zdoctor.train.world import World

# Held until the process ends; World.leave says why.
KEEP_ALIVE = []


def force(owner, name, **forced):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        KEEP_ALIVE.append(args)
        return real(*args, **{**kwargs, **forced})

    setattr(owner, name, call)


def lift_hardware_checks():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    get_accelerator().is_fp16_supported = lambda: True
    lightning_deepspeed.CUDAAccelerator = CPUAccelerator
    lightning_deepspeed._validate_device_index_selection = lambda devices: None
    _AcceleratorConnector._check_strategy_and_fallback = lambda self: None
    force(_AcceleratorConnector, "__init__", accelerator="cpu")
    force(FullyShardedDataParallel, "__init__", device_id=torch.device("cpu"))
    # Lightning passes a GPU index here.
    force(deepspeed, "initialize", args=None)


def run(folder, argv, rendezvous):
    """Without `rendezvous`, the script starts its own ranks."""
    lift_hardware_checks()
    os.chdir(folder)
    sys.path.insert(0, folder)
    sys.argv = argv
    world = World.join("cpu", rendezvous)
    if not dist.is_initialized():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    KEEP_ALIVE.append(runpy.run_path(os.path.abspath(argv[0]), run_name="__main__"))
    world.leave()
