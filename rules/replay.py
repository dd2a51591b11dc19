"""Runs a rule's bad/ or good/ example on the real frameworks, inside a CPU rank.

Lightning refuses FSDP and DeepSpeed without CUDA, Accelerate refuses FSDP, and DeepSpeed refuses
fp16 on most CPUs. Those hardware checks are all that is replaced. tests/replaying.py starts the
ranks.
"""

import os
import runpy
import sys

import deepspeed
import lightning.fabric.strategies.deepspeed as fabric_deepspeed
import lightning.pytorch.strategies.deepspeed as lightning_deepspeed
import replay_launch
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from deepspeed.accelerator import get_accelerator
from lightning.fabric.accelerators import CPUAccelerator as FabricCPUAccelerator
from lightning.fabric.connector import _Connector
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.distributed.fsdp import FullyShardedDataParallel

from zdoctor.train.world import World

# Held until the process ends; World.leave says why.
KEEP_ALIVE = []
# DeepSpeed would take a minute to build its shared-memory collectives. Its first look at this
# table takes two seconds, so it is done before the ranks are forked.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def force(owner, name, **forced):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        KEEP_ALIVE.append(args)
        return real(*args, **{**kwargs, **forced})

    setattr(owner, name, call)


def lift_hardware_checks():
    get_accelerator().is_fp16_supported = lambda: True
    lightning_deepspeed.CUDAAccelerator = CPUAccelerator
    fabric_deepspeed.CUDAAccelerator = FabricCPUAccelerator
    for module in (lightning_deepspeed, fabric_deepspeed):
        module._validate_device_index_selection = lambda devices: None
    for connector in (_AcceleratorConnector, _Connector):
        connector._check_strategy_and_fallback = lambda self: None
        force(connector, "__init__", accelerator="cpu")
    force(FullyShardedDataParallel, "__init__", device_id=torch.device("cpu"))
    # Lightning passes a GPU index here.
    force(deepspeed, "initialize", args=None)
    count_ranks_as_gpus()


def count_ranks_as_gpus():
    """Accelerate turns FSDP on only for what it takes to be several GPUs."""
    real = PartialState._prepare_backend

    def prepare_backend(self, *_, **__):
        real(self, False, False, "gloo")
        return "gloo", DistributedType.MULTI_CPU

    PartialState._prepare_backend = prepare_backend
    real_init = AcceleratorState.__init__

    def init(self, *args, **kwargs):
        if os.environ.get("ACCELERATE_USE_FSDP") == "true" or kwargs.get("fsdp_plugin"):
            PartialState()._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        real_init(self, *args, **kwargs)

    AcceleratorState.__init__ = init


def run(folder, argv, rendezvous, lifts=True, waits=True):
    """Without `rendezvous`, the script starts its own ranks.

    Unless it `waits`, a rank that is done leaves at once, so that one which would hang in a
    collective fails there.
    """
    if lifts:
        lift_hardware_checks()
    os.chdir(folder)
    sys.path.insert(0, folder)
    world = World.join("cpu", rendezvous)
    if dist.is_initialized():
        # The frameworks want it set. The group is there already, so nothing listens on it.
        os.environ["MASTER_PORT"] = "29500"
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    sys.argv = replay_launch.through_launcher(argv[0]) if argv[0].endswith(".sh") else argv
    KEEP_ALIVE.append(runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__"))
    print("finished")
    if waits:
        world.leave()
