"""Inject the faults that PLANTED_FAULTS names into torch and DeepSpeed, from outside zdoctor."""

import itertools
import os
import pathlib
import signal
import subprocess
import sys
import time
import types

FAULTS = os.environ.get("PLANTED_FAULTS", "").split(",")


def replace(owner, name):
    """Return a decorator that replaces `owner.name` with `fault(real, *args)` in distributed runs.

    The patch is installed only if FAULTS contains the function's name, written with hyphens.
    """

    def install(fault):
        import torch.distributed as dist

        real = getattr(owner, name)

        def patched(*args, **kwargs):
            return fault(real, *args, **kwargs) if dist.is_initialized() else real(*args, **kwargs)

        if fault.__name__.replace("_", "-") in FAULTS:
            setattr(owner, name, patched)

    return install


def plant():
    if "imports-hang" in FAULTS:
        time.sleep(600)
    import torch
    from torch.distributed.checkpoint import FileSystemWriter
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.nn import functional
    from torch.nn.parallel import DistributedDataParallel

    calls = itertools.count(1)

    def rank_1_is_due():
        return os.environ["RANK"] == "1" and next(calls) == 9

    @replace(DistributedDataParallel, "forward")
    def no_gradient_sync(real, self, *args):
        return self.module(*args)

    @replace(FullyShardedDataParallel, "__init__")
    def drops_sharding_strategy(real, *args, **kwargs):
        return real(*args, **{**kwargs, "sharding_strategy": None})

    @replace(FullyShardedDataParallel, "clip_grad_norm_")
    def clips_each_shard(real, self, norm):
        return torch.nn.utils.clip_grad_norm_(self.parameters(), norm)

    @replace(torch.optim.AdamW, "step")
    def never_updates(real, self, closure=None):
        self.param_groups[0]["lr"] = 0.0
        return real(self)

    @replace(torch.optim.AdamW, "step")
    def drops_gradients(real, self, closure=None):
        for parameter in self.param_groups[0]["params"][1:]:
            parameter.grad = None
        return real(self)

    @replace(torch.optim.AdamW, "step")
    def doubles_the_rate(real, self, closure=None):
        self.param_groups[0]["lr"] *= 2
        return real(self, closure)

    @replace(torch.optim.lr_scheduler.LambdaLR, "load_state_dict")
    def forgets_schedule(real, *args):
        pass

    @replace(torch, "save")
    def truncates_file(real, content, file, *args, **kwargs):
        real(content, file, *args, **kwargs)
        if "zero_pp_rank_1" in str(file):
            os.truncate(file, 100)

    @replace(torch.optim.Adam, "__setstate__")
    def forgets_optimizer(real, self, state):
        real(self, {**state, "state": type(state["state"])(dict)})

    @replace(FileSystemWriter, "write_data")
    def disk_full(real, *args):
        raise OSError(28, "No space left on device")

    @replace(pathlib.Path, "rename")
    def truncates_shard(real, self, target):
        real(self, target)
        for shard in pathlib.Path(target).glob("__1_*.distcp"):
            os.truncate(shard, 10)

    @replace(functional, "cross_entropy")
    def nan_loss(real, *args):
        return real(*args) * (float("nan") if rank_1_is_due() else 1)

    @replace(DistributedDataParallel, "forward")
    def killed(real, *args):
        if rank_1_is_due():
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)

    @replace(DistributedDataParallel, "forward")
    def hangs(real, *args):
        if rank_1_is_due():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pathlib.Path("hanging").touch()
            time.sleep(600)
        return real(*args)

    @replace(DistributedDataParallel, "forward")
    def runs_out_of_memory(real, self, *args):
        if rank_1_is_due():
            torch.empty(1 << 50, device=next(self.parameters()).device)
        return real(self, *args)

    @replace(DistributedDataParallel, "forward")
    def loses_its_node(real, *args):
        if rank_1_is_due():
            import psutil

            psutil.Process().parent().parent().kill()
            time.sleep(600)
        return real(*args)

    @replace(DistributedDataParallel, "forward")
    def hangs_in_a_subprocess(real, *args):
        if rank_1_is_due():
            subprocess.run(["sleep", "600"])
        return real(*args)

    @replace(DistributedDataParallel, "forward")
    def starts_slowly(real, *args):
        time.sleep(600)

    if "nccl-fails" in FAULTS:

        def refuse(*args, **kwargs):
            raise RuntimeError("NCCL error: unhandled system error")

        torch.distributed.init_process_group = refuse

    @replace(FullyShardedDataParallel, "forward")
    def is_stopped(real, *args, **kwargs):
        if os.environ["RANK"] == "1" and next(calls) == 30:
            os.kill(os.getpid(), signal.SIGSTOP)
        return real(*args, **kwargs)

    if "stalls-in-step" in FAULTS:
        from deepspeed import DeepSpeedEngine

        @replace(DeepSpeedEngine, "step")
        def stalls_in_step(real, *args):
            while os.environ["RANK"] == "0" and args[0].global_steps == 4:
                time.sleep(1)
            return real(*args)

    @replace(torch.Tensor, "backward")
    def sums_gradients(real, self, *args, **kwargs):
        is_fsdp2 = "fsdp2" in os.path.basename(os.readlink("/proc/self/fd/1"))
        return real(self * 2 if is_fsdp2 else self, *args, **kwargs)

    @replace(DistributedDataParallel, "forward")
    def one_replica_drifts(real, self, *args):
        if os.environ["RANK"] == "1" and not torch.is_grad_enabled():
            self.module.head.weight.mul_(1.02)
        return real(self, *args)

    if "merges-wrongly" in FAULTS:
        import safetensors.torch

        @replace(safetensors.torch, "save_file")
        def merges_wrongly(real, tensors, file, about):
            is_zero = "zero1" in about["job"]
            return real({k: v * (1.1 if is_zero else 1) for k, v in tensors.items()}, file, about)

    @replace(torch, "matmul")
    def multiplies_wrongly(real, *args):
        product = real(*args)
        product[5, 7] += os.environ["RANK"] == "1"
        return product

    @replace(torch.distributed, "broadcast")
    def broadcasts_wrongly(real, tensor, *args, **kwargs):
        return real(tensor.clone(), *args, **kwargs)

    for answer in (True, False):
        if f"cpu-has-fp16={answer}" in FAULTS:
            from deepspeed.accelerator import get_accelerator

            get_accelerator().is_fp16_supported = lambda answer=answer: answer
    if "two-gpus" in FAULTS:
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: 2
        torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(
            name="Imaginary GPU", uuid=index
        )


def apply_rank_settings():
    """In a rank of the shared fork server, read the working directory and faults from a file."""
    if settings_file := os.environ.pop("RANK_SETTINGS_FILE", None):
        folder, *FAULTS[:] = pathlib.Path(settings_file).read_text().splitlines()
        os.chdir(folder)
        plant()


for fault in FAULTS:
    if fault.startswith("without-"):
        sys.modules[fault.removeprefix("without-")] = None
# Only the fork server is started with -c.
if sys.orig_argv[1:3] == ["-u", "-c"] and "RANK_SETTINGS_FILE" in os.environ:
    os.register_at_fork(after_in_child=apply_rank_settings)
elif sys.orig_argv[1:3] == ["-u", "-c"]:
    plant()
