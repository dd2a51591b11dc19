"""NVIDIA's driver and GPUs, as NVML tells of them. Any one call may be unsupported."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import pynvml

from zdoctor.model.environment import Fact, gibibytes

# The bits of nvmlClocksThrottleReasons that a healthy GPU does not have, even under load.
_SLOWDOWNS = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_BF16_FROM = 8
_LINKS = 18


def facts(torch_cuda: str | None, count: int | None) -> Iterator[Fact]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # A driver that was upgraded without a reboot. No driver at all is no fault.
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            yield Fact("driver", "NVIDIA's kernel module and library differ; reboot", "error")
        else:
            yield Fact("driver", f"no NVIDIA driver answers ({error})")
        return
    try:
        yield from _driver(torch_cuda)
        handles = [_ask("DeviceGetHandleByIndex", n) for n in range(_ask("DeviceGetCount") or 0)]
        visible, remarks = _visible(handles)
        yield from remarks
        for index in visible[:count]:
            yield from _gpu(f"GPU {index}", handles[index])
    finally:
        _ask("Shutdown")


def _ask(name: str, *arguments: object) -> Any:
    try:
        answer = getattr(pynvml, f"nvml{name}")(*arguments)
    except pynvml.NVMLError:
        return None
    return answer.decode() if isinstance(answer, bytes) else answer


def _driver(torch_cuda: str | None) -> Iterator[Fact]:
    newest = _ask("SystemGetCudaDriverVersion")
    supports = f"{newest // 1000}.{newest % 1000 // 10}" if newest else "?"
    yield Fact("driver", f"{_ask('SystemGetDriverVersion')}, for CUDA up to {supports}")
    if torch_cuda == "":
        yield Fact(
            "driver", "there is an NVIDIA driver, but torch is a build without CUDA", "warning"
        )
    elif torch_cuda and newest and int(torch_cuda.split(".")[0]) > newest // 1000:
        # A warning only, since NVML does not see NVIDIA's forward-compatibility package.
        text = (
            f"torch is built for CUDA {torch_cuda}, and the driver supports up to {supports}; "
            "without cuda-compat, torch will find no GPU"
        )
        yield Fact("driver", text, "warning")


def _visible(handles: list[Any]) -> tuple[list[int], list[Fact]]:
    """As CUDA reads the variable: it stops at the first entry that names no GPU."""
    name = "CUDA_VISIBLE_DEVICES"
    if (setting := os.environ.get(name)) is None:
        return [*range(len(handles))], []
    visible: list[int] = []
    remarks = [Fact(name, repr(setting))]
    uuids = [(handle and _ask("DeviceGetUUID", handle)) or "" for handle in handles]
    for entry in (each.strip() for each in setting.split(",")) if setting not in ("", "-1") else ():
        if entry.startswith("MIG-"):
            return visible, [
                *remarks,
                Fact(name, "it names a MIG instance, which is not looked at"),
            ]
        matches = [
            n
            for n, uuid in enumerate(uuids)
            if entry == str(n) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            text = (
                f"{name} has {entry!r}, which is none of {len(handles)} GPUs, so CUDA stops there"
            )
            return visible, [*remarks, Fact(name, text, "warning")]
        visible += matches
    return visible, remarks


def _gpu(topic: str, handle: Any) -> Iterator[Fact]:
    if handle is None:
        yield Fact(topic, f"{topic} does not answer, and may have fallen off the bus", "warning")
        return

    def ask(name: str, *arguments: object) -> Any:
        return _ask(f"DeviceGet{name}", handle, *arguments)

    parts = [ask("Name") or "unnamed"]
    if memory := ask("MemoryInfo"):
        parts.append(f"{gibibytes(memory.free)} free of {gibibytes(memory.total)}")
    if capability := ask("CudaComputeCapability"):
        parts.append("bf16" if capability[0] >= _BF16_FROM else "no native bf16")
    lanes, most_lanes = ask("CurrPcieLinkWidth"), ask("MaxPcieLinkWidth")
    if lanes and (generation := ask("MaxPcieLinkGeneration")):
        # An idle GPU drops to a lower generation, and some to fewer lanes.
        parts.append(
            f"PCIe {generation} x{lanes}" + f" of x{most_lanes}" * (lanes < (most_lanes or 0))
        )
    if links := sum(bool(ask("NvLinkState", link)) for link in range(_LINKS)):
        parts.append(f"{links} NVLinks")
    yield Fact(topic, ", ".join(parts))

    errors = ask(
        "TotalEccErrors", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    if errors:
        text = f"{topic} has had {errors} uncorrected ECC errors since its driver was loaded"
        yield Fact(topic, f"{text}; have it reset", "error")
    reasons = ask("CurrentClocksThrottleReasons") or 0
    if causes := dict.fromkeys(cause for bit, cause in _SLOWDOWNS.items() if reasons & bit):
        yield Fact(topic, f"{topic} is throttled by {' and '.join(causes)}", "warning")
    if others := [
        each.pid for each in ask("ComputeRunningProcesses") or () if each.pid != os.getpid()
    ]:
        yield Fact(topic, f"{topic} is in use by process {', '.join(map(str, others))}", "warning")
    if (mode := ask("MigMode")) and mode[0]:
        yield Fact(topic, f"{topic} is split by MIG, whose instances NCCL cannot join", "warning")
