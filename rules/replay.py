"""Runs a rule's bad/ or good/ example on the real frameworks, inside a CPU rank.

Lightning refuses FSDP and DeepSpeed without CUDA, Accelerate refuses FSDP, and DeepSpeed refuses
fp16 on most CPUs. Those hardware checks are all that is replaced. tests/helpers/replaying.py starts the
ranks.
"""

import os
import runpy
import sys

import replay_launch
import torch.distributed as dist
from lightning.fabric.connector import _Connector
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.distributed.fsdp import FullyShardedDataParallel

from zdoctor.instrument import cpu_patches
from zdoctor.instrument.world import World

cpu_patches.skip_deepspeed_shm_op()

# Held until the process ends; World.leave says why.
KEEP_ALIVE = []


def keep_alive(owner, name):
    real = getattr(owner, name)

    def call(*args, **kwargs):
        KEEP_ALIVE.append(args)
        return real(*args, **kwargs)

    setattr(owner, name, call)


def patch_hardware_checks():
    cpu_patches.patch_all()
    for owner in (_AcceleratorConnector, _Connector, FullyShardedDataParallel):
        keep_alive(owner, "__init__")


def run(folder, argv, rendezvous, patches=True, waits=True):
    """Without `rendezvous`, the script starts its own ranks.

    Unless it `waits`, a rank that is done leaves at once, so that one which would hang in a
    collective fails there.
    """
    if patches:
        patch_hardware_checks()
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
