"""Looks at this machine through NVML, psutil and package metadata. It imports no framework."""

from __future__ import annotations

from pathlib import Path

from zdoctor.machine import gpus, host, software
from zdoctor.machine.software import versions
from zdoctor.model.machine import Machine

__all__ = ["inspect", "versions"]


def inspect(folder: Path, gpu_count: int | None = None) -> Machine:
    """`folder` is where checkpoints go. Only the first `gpu_count` visible GPUs are looked at."""
    found, cuda = versions(), software.torch_cuda()
    facts = [*gpus.facts(cuda, gpu_count)] if gpu_count != 0 else []
    facts += host.facts(folder)
    if "deepspeed" in found:
        facts += software.build_tools(cuda if gpu_count != 0 else None)
    return Machine(found, facts)
