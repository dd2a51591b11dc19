"""The supervisor task that lists the GPUs that torch can use."""

import os
from importlib import import_module

from zdoctor.environment import cuda_driver
from zdoctor.environment.software import torch_cuda
from zdoctor.launch.events import emit


def report() -> None:
    """Emit a "gpu" event for each usable GPU, or one "no-gpu" event with the reason."""
    if found := _from_driver():
        for name, uuid in found:
            emit("gpu", name=name, uuid=uuid)
        return
    torch, visible = import_module("torch"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            emit("gpu", name=gpu.name, uuid=f"GPU-{gpu.uuid}")
    elif not torch.backends.cuda.is_built():
        emit("no-gpu", message=f"torch {torch.__version__} is a build without CUDA")
    elif visible is not None:
        emit("no-gpu", message=f"CUDA_VISIBLE_DEVICES is {visible!r}")
    else:
        emit("no-gpu", message="CUDA finds no driver or no device")


def _from_driver() -> list[tuple[str, str]]:
    """Return each GPU's name and UUID from libcuda, or an empty list if torch has to be asked.

    If the driver clearly supports torch's CUDA version, it lists the same GPUs as torch would, and
    saves the seconds that importing torch takes.
    """
    if not (built_for := torch_cuda()):
        return []
    cuda = cuda_driver.ask_in_this_process()
    is_supported = cuda.version // 1000 >= int(built_for.partition(".")[0])
    return [*zip(cuda.names, cuda.uuids, strict=True)] if is_supported else []
