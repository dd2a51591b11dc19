"""A task that lists the GPUs that torch can use."""

import os

import torch

from zdoctor.launch.events import emit


def report() -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            emit("gpu", name=torch.cuda.get_device_name(index))
    elif not torch.backends.cuda.is_built():
        emit("no-gpu", message=f"torch {torch.__version__} is a build without CUDA")
    elif visible is not None:
        emit("no-gpu", message=f"CUDA_VISIBLE_DEVICES is {visible!r}")
    else:
        emit("no-gpu", message="CUDA finds no driver or no device")
