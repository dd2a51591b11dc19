"""Report on the NVIDIA driver and GPUs through NVML, where any call may be unsupported."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import pynvml

from zdoctor.environment import links, nvml
from zdoctor.model.environment import Fact, gibibytes
from zdoctor.model.launch import Gpu

# The bits of nvmlClocksThrottleReasons that are never set on a healthy GPU, even under load.
_SLOWDOWNS = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_BF16_MIN_CAPABILITY = 8
_MAX_NVLINKS = 18


def facts(torch_cuda: str | None, count: int | None) -> Iterator[Fact]:
    """Yield facts about the driver and the first `count` visible GPUs.

    `torch_cuda` is the result of `software.torch_cuda`.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A mismatch means that the driver was upgraded without a reboot. Having no driver at all is
        # not an error.
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            yield Fact(
                "driver", "NVIDIA's kernel module and library versions differ; reboot", "error"
            )
        else:
            yield Fact("driver", f"no NVIDIA driver is available ({error})")
        return
    try:
        yield from _driver_facts(torch_cuda)
        handles = _handles()
        visible, notes = _visible_gpus(handles)
        yield from notes
        for index in visible[:count]:
            yield from _gpu_facts(f"GPU {index}", handles[index])
    finally:
        _nvml("Shutdown")


def smallest() -> Gpu | None:
    """Return the visible GPU that has the least memory, or None if there is none."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        handles = _handles()
        found = [
            Gpu(_nvml("DeviceGetName", handle) or "GPU", (memory.total,))
            for handle in (handles[index] for index in _visible_gpus(handles)[0])
            if handle is not None and (memory := _nvml("DeviceGetMemoryInfo", handle))
        ]
        return min(found, key=lambda gpu: gpu.sizes, default=None)
    finally:
        _nvml("Shutdown")


def link_gigabytes(uuid: str) -> tuple[str, float] | None:
    """Return a GPU's fastest link to other GPUs as ("NVLink" or "PCIe", GB/s in one direction).

    NVLinks are summed. `uuid` may lack its "GPU-" prefix. The result is None if it is not known.
    """
    with nvml.started() as driver:
        for gpu in driver.devices:
            if gpu.uuid == f"GPU-{str(uuid).removeprefix('GPU-')}":
                return links.fastest(links.read(gpu))
    return None


def _handles() -> list[Any]:
    return [_nvml("DeviceGetHandleByIndex", n) for n in range(_nvml("DeviceGetCount") or 0)]


def _nvml(name: str, *arguments: object) -> Any:
    """Call `pynvml.nvml<name>`, and return None if the call fails."""
    try:
        result = getattr(pynvml, f"nvml{name}")(*arguments)
    except pynvml.NVMLError:
        return None
    return result.decode() if isinstance(result, bytes) else result


def _driver_facts(torch_cuda: str | None) -> Iterator[Fact]:
    newest = _nvml("SystemGetCudaDriverVersion")
    supports = f"{newest // 1000}.{newest % 1000 // 10}" if newest else "?"
    yield Fact("driver", f"{_nvml('SystemGetDriverVersion')}, for CUDA up to {supports}")
    if torch_cuda == "":
        yield Fact(
            "driver", "there is an NVIDIA driver, but torch is a build without CUDA", "warning"
        )
    elif torch_cuda and newest and int(torch_cuda.split(".")[0]) > newest // 1000:
        # Only a warning, since NVML cannot see NVIDIA's forward-compatibility package.
        text = (
            f"torch is built for CUDA {torch_cuda}, but the driver supports up to {supports}; "
            "without cuda-compat, torch will find no GPU"
        )
        yield Fact("driver", text, "warning")


def _visible_gpus(handles: list[Any]) -> tuple[list[int], list[Fact]]:
    """Return the indices that CUDA_VISIBLE_DEVICES selects, and facts about that variable.

    Like CUDA, this stops at the first entry that matches no GPU.
    """
    name = "CUDA_VISIBLE_DEVICES"
    if (setting := os.environ.get(name)) is None:
        return [*range(len(handles))], []
    visible: list[int] = []
    notes = [Fact(name, repr(setting))]
    uuids = [(handle and _nvml("DeviceGetUUID", handle)) or "" for handle in handles]
    for entry in (each.strip() for each in setting.split(",")) if setting not in ("", "-1") else ():
        if entry.startswith("MIG-"):
            return visible, [
                *notes,
                Fact(name, "it names a MIG instance, which is not inspected"),
            ]
        matches = [
            n
            for n, uuid in enumerate(uuids)
            if entry == str(n) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            text = (
                f"{name} contains {entry!r}, which matches no GPU (this machine has "
                f"{len(handles)}), so CUDA ignores it and every later entry"
            )
            return visible, [*notes, Fact(name, text, "warning")]
        visible += matches
    return visible, notes


def _gpu_facts(topic: str, handle: Any) -> Iterator[Fact]:
    if handle is None:
        yield Fact(topic, f"{topic} does not respond, and may have fallen off the bus", "warning")
        return

    def query(name: str, *arguments: object) -> Any:
        return _nvml(f"DeviceGet{name}", handle, *arguments)

    parts = [query("Name") or "unnamed"]
    if memory := query("MemoryInfo"):
        parts.append(f"{gibibytes(memory.free)} free of {gibibytes(memory.total)}")
    if capability := query("CudaComputeCapability"):
        parts.append("bf16" if capability[0] >= _BF16_MIN_CAPABILITY else "no native bf16")
    lanes, max_lanes = query("CurrPcieLinkWidth"), query("MaxPcieLinkWidth")
    if lanes and (generation := query("MaxPcieLinkGeneration")):
        # An idle GPU drops to a lower generation, and some to fewer lanes.
        parts.append(
            f"PCIe {generation} x{lanes}" + f" of x{max_lanes}" * (lanes < (max_lanes or 0))
        )
    if links := sum(bool(query("NvLinkState", link)) for link in range(_MAX_NVLINKS)):
        parts.append(f"{links} NVLinks")
    yield Fact(topic, ", ".join(parts))

    errors = query(
        "TotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    if errors:
        text = f"{topic} has had {errors} uncorrected ECC errors since its driver was loaded"
        yield Fact(topic, f"{text}; ask for the GPU to be reset", "error")
    reasons = query("CurrentClocksThrottleReasons") or 0
    if causes := dict.fromkeys(cause for bit, cause in _SLOWDOWNS.items() if reasons & bit):
        yield Fact(topic, f"{topic} is throttled by {' and '.join(causes)}", "warning")
    if others := [
        each.pid for each in query("ComputeRunningProcesses") or () if each.pid != os.getpid()
    ]:
        yield Fact(topic, f"{topic} is in use by process {', '.join(map(str, others))}", "warning")
    if (mode := query("MigMode")) and mode[0]:
        yield Fact(
            topic, f"{topic} is in MIG mode, and NCCL cannot connect MIG instances", "warning"
        )
