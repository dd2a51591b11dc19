"""Run a rule's bad/ or good/ example on the real frameworks, inside a CPU rank.

Lightning rejects FSDP and DeepSpeed without CUDA, Accelerate rejects FSDP, and DeepSpeed rejects
fp16 on most CPUs. Only those hardware checks are patched out. The ranks are started by
tests/helpers/replaying.py.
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

# Objects that must stay referenced until the process exits; see World.leave for the reason.
KEEP_ALIVE = []


def keep_alive(owner, name):
    """Patch the method `name` of `owner` to keep a reference to its arguments, including self."""
    real = getattr(owner, name)

    def call(*args, **kwargs):
        KEEP_ALIVE.append(args)
        return real(*args, **kwargs)

    setattr(owner, name, call)


def patch_hardware_checks():
    cpu_patches.patch_all()
    for owner in (_AcceleratorConnector, _Connector, FullyShardedDataParallel):
        keep_alive(owner, "__init__")


def run(folder, argv, rendezvous, patches=True, wait_for_peers=True):
    """Run the example in `folder` on this rank.

    If `rendezvous` is None, the script starts its own ranks. If `wait_for_peers` is false, a rank
    exits as soon as it finishes, so a rank that would hang in a collective fails there instead.
    """
    if patches:
        patch_hardware_checks()
    os.chdir(folder)
    sys.path.insert(0, folder)
    world = World.join("cpu", rendezvous)
    if dist.is_initialized():
        # The frameworks require MASTER_PORT, but the process group already exists, so nothing
        # listens on this port.
        os.environ["MASTER_PORT"] = "29500"
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    sys.argv = replay_launch.through_launcher(argv[0]) if argv[0].endswith(".sh") else argv
    KEEP_ALIVE.append(runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__"))
    print("finished")
    if wait_for_peers:
        world.leave()
