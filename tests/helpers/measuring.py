"""Runs a job's script on real CPU ranks, and measures the peak of its tensors.

The meter shares no code with the estimate. It adds up all live storages after every operation.
"""

import contextlib
import os
import runpy
import socket
import weakref
from importlib import import_module
from pathlib import Path

from measured_jobs import STEPS

from zdoctor.environment import devices
from zdoctor.launch.events import emit

PRELOAD = [
    *("torch", "torch._dynamo", "deepspeed", "lightning", "peft", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "deepspeed.runtime.zero.muon.muon_optimizer"),
]


@contextlib.contextmanager
def measurer(logs):
    """Yield a function that runs a folder's train.py, and returns the highest peak of its ranks."""
    environment = {"PYTHONPATH": str(Path(__file__).parent), "HF_HUB_OFFLINE": "1"}
    with devices.choose(None, 2).supervisor(logs, PRELOAD, variables=environment) as supervisor:

        def measure(folder, ranks, accumulation):
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", 0))
                port = listener.getsockname()[1]
            for name, count, more in (
                ("save_weights", 1, {}),
                ("run", ranks, {"port": port, "accumulation": accumulation}),
            ):
                arguments = {"folder": str(folder), **more}
                outcome = supervisor.run(name, f"measuring:{name}", arguments, count)
                assert not outcome.failure, outcome.logs[0].read_text()[-3000:]
            return max(each["size"] for each in outcome.of_kind("peak"))

        yield measure


def save_weights(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(f"{folder}/model")
    getattr(transformers, config.architectures[0])(config).save_pretrained(f"{folder}/model")


def run(folder, port, accumulation):
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.utils._python_dispatch import _disable_current_modes

    from zdoctor.instrument import cpu_patches

    os.chdir(folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="0")
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], GROUP_RANK="0")
    os.environ["LOCAL_RANK"] = os.environ["RANK"]
    cpu_patches.skip_deepspeed_shm_op()
    cpu_patches.patch_all()
    # On a GPU, `foreach` is the default.
    import_module("torch.optim.adam")._default_to_fused_or_foreach = lambda *_, **__: (False, True)
    meter, passes, peaks, original = new_meter(), [], [], torch.autograd.backward

    def backward(*args, **kwargs):
        # On the CPU, loading shares one memory with training, so the first step is left out.
        if len(passes) == accumulation:
            meter.peak = 0
        passes.append(None)
        original(*args, **kwargs)

    def reduce_scatter(*args, original=torch.distributed.reduce_scatter_single, **kwargs):
        # gloo copies the input, and NCCL does not.
        with _disable_current_modes():
            return original(*args, **kwargs)

    torch.autograd.backward = backward
    for module in (torch.distributed, torch.distributed.distributed_c10d):
        module.reduce_scatter_single = reduce_scatter
    register_optimizer_step_post_hook(lambda *_: peaks.append(meter.peak))
    with meter:
        runpy.run_path("train.py", run_name="__main__")
    assert len(passes) == STEPS * accumulation
    emit("peak", size=peaks[-1])


def new_meter():
    import torch
    from torch.distributed.tensor import DTensor
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    class Meter(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.peak, self.storages = 0, weakref.WeakValueDictionary()

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            result = op(*args, **(kwargs or {}))
            for each in tree_leaves((result, args)):
                if type(each) in (torch.Tensor, torch.nn.Parameter) and each.is_cpu:
                    self.storages[each.untyped_storage()._cdata] = each.untyped_storage()
            if not op.is_view:
                self.peak = max(self.peak, sum(each.nbytes() for each in self.storages.values()))
            return result

    return Meter()
