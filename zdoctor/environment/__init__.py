"""Looks at this machine through NVML, psutil and package metadata. It imports no framework."""

from __future__ import annotations

import threading
from pathlib import Path

from zdoctor.environment import gpus, host, software
from zdoctor.environment.software import versions
from zdoctor.model.environment import EnvironmentReport, Fact

__all__ = ["inspect", "versions"]
_NVML_S = 30.0


def inspect(
    folder: Path, gpu_count: int | None = None, timeout_s: float = _NVML_S
) -> EnvironmentReport:
    """`folder` is where checkpoints go. Only the first `gpu_count` visible GPUs are looked at."""
    found, cuda = versions(), software.torch_cuda()
    facts = _gpu_facts(cuda, gpu_count, min(timeout_s, _NVML_S)) if gpu_count != 0 else []
    facts += host.facts(folder)
    if "deepspeed" in found:
        facts += software.build_tools(cuda if gpu_count != 0 else None)
    return EnvironmentReport(found, facts)


def _gpu_facts(cuda: str | None, count: int | None, timeout_s: float) -> list[Fact]:
    """On a GPU that has hung, NVML's calls hang too."""
    found: list[Fact] = []
    query = threading.Thread(target=found.extend, args=[gpus.facts(cuda, count)], daemon=True)
    query.start()
    query.join(timeout_s)
    if not query.is_alive():
        return found
    text = f"NVIDIA's driver has not answered in {timeout_s:.0f} s, as when a GPU has hung"
    return [*found, Fact("driver", text, "error" if timeout_s == _NVML_S else "warning")]
