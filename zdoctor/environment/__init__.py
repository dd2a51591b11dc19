"""Inspect this machine through NVML, psutil and package metadata, without importing torch."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from zdoctor.environment import cuda_driver, gpus, host, infiniband, software
from zdoctor.environment.software import versions
from zdoctor.model.environment import EnvironmentReport, Fact

__all__ = ["inspect", "versions"]
_NVML_S = 30.0
_CUDA_S = 30.0


def inspect(
    folder: Path, gpu_count: int | None = None, timeout_s: float = _CUDA_S + _NVML_S
) -> EnvironmentReport:
    """Return the report that `zdoctor env` prints.

    `folder` is where checkpoints will be written. Only the first `gpu_count` visible GPUs are
    inspected, and CUDA and NVML together get at most `timeout_s` seconds to respond. A `gpu_count`
    of 0 is for CPU ranks, which use neither a GPU nor InfiniBand.
    """
    found, cuda = versions(), software.torch_cuda()
    facts = [*_gpu_facts(cuda, gpu_count, timeout_s), *infiniband.facts()] if gpu_count != 0 else []
    facts += host.facts(folder)
    if "deepspeed" in found:
        facts += software.build_tools(cuda if gpu_count != 0 else None)
    return EnvironmentReport(found, facts)


def _gpu_facts(torch_cuda: str | None, count: int | None, timeout_s: float) -> list[Fact]:
    """Query NVML in a thread with a timeout, since its calls hang when a GPU has hung."""
    deadline = time.monotonic() + timeout_s
    cuda = cuda_driver.ask(min(timeout_s / 2, _CUDA_S))
    found: list[Fact] = []

    def collect() -> None:
        try:
            found.extend(gpus.facts(torch_cuda, count, cuda))
        except Exception as error:
            # An exception would only end this thread, and the GPUs would seem to have passed.
            found.append(Fact("driver", f"the GPUs were not fully checked: {error!r}", "warning"))

    query = threading.Thread(target=collect, daemon=True)
    query.start()
    # CUDA may have used all of its half, and a little more.
    wait_s = min(max(deadline - time.monotonic(), timeout_s / 2), _NVML_S)
    query.join(wait_s)
    if not query.is_alive():
        return found
    text = f"NVIDIA's driver did not respond within {wait_s:.0f} s; a GPU may have hung"
    return [*found, Fact("driver", text, "error" if wait_s == _NVML_S else "warning")]
