"""Looks at this machine through NVML, psutil and package metadata. It imports no framework."""

from __future__ import annotations

from pathlib import Path

from zdoctor.machine import gpus, host, software
from zdoctor.model.machine import Machine


def inspect(folder: Path, gpu_count: int | None = None) -> Machine:
    """`folder` is where checkpoints go. Only the first `gpu_count` visible GPUs are looked at."""
    versions, cuda = software.versions(), software.torch_cuda()
    facts = [*gpus.facts(cuda, gpu_count)] if gpu_count != 0 else []
    facts += host.facts(folder)
    if "deepspeed" in versions:
        facts += software.build_tools(cuda if gpu_count != 0 else None)
    return Machine(versions, facts)
