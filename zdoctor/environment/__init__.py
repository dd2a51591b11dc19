"""Inspect this machine through NVML, psutil and package metadata, without importing torch."""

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
    """Return the report that `zdoctor env` prints.

    `folder` is where checkpoints will be written. Only the first `gpu_count` visible GPUs are
    inspected, and NVML gets at most `timeout_s` seconds to respond.
    """
    found, cuda = versions(), software.torch_cuda()
    facts = _gpu_facts(cuda, gpu_count, min(timeout_s, _NVML_S)) if gpu_count != 0 else []
    facts += host.facts(folder)
    if "deepspeed" in found:
        facts += software.build_tools(cuda if gpu_count != 0 else None)
    return EnvironmentReport(found, facts)


def _gpu_facts(cuda: str | None, count: int | None, timeout_s: float) -> list[Fact]:
    """Query NVML in a thread with a timeout, since its calls hang when a GPU has hung."""
    found: list[Fact] = []
    query = threading.Thread(target=found.extend, args=[gpus.facts(cuda, count)], daemon=True)
    query.start()
    query.join(timeout_s)
    if not query.is_alive():
        return found
    text = f"NVIDIA's driver did not respond within {timeout_s:.0f} s; a GPU may have hung"
    return [*found, Fact("driver", text, "error" if timeout_s == _NVML_S else "warning")]
