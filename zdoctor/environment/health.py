"""Judge one GPU by its memory errors, its clocks, its other users and the NVML calls that fail."""

from __future__ import annotations

import os
from collections.abc import Iterator

import pynvml

from zdoctor.environment import nvml
from zdoctor.model.environment import Fact, Severity

_RESET = "ask for the GPU to be reset, then run dcgmi diag -r 2"
# The bits of nvmlClocksThrottleReasons that are never set on a healthy GPU, even under load.
_SLOWDOWNS = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "a power brake"}
_RECOVERY_ACTION_FIELD = 230
# The values of nvmlDeviceGpuRecoveryAction_t without which a GPU cannot be used again.
_REQUIRED_RECOVERY = {1: "a reset", 2: "a reboot", 6: "a bus reset", 7: "a reboot"}


def problems(gpu: nvml.Device) -> Iterator[Fact]:
    """Yield a warning or an error for each fault that the GPU reports."""
    for severity, text in (*_memory_faults(gpu), *_other_faults(gpu)):
        yield Fact(gpu.topic, f"{gpu} {text}", severity)


def _memory_faults(gpu: nvml.Device) -> Iterator[tuple[Severity, str]]:
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    if errors := gpu.get("TotalEccErrors", uncorrected, pynvml.NVML_VOLATILE_ECC):
        text = f"has had {errors} uncorrected ECC errors since its driver was loaded; {_RESET}"
        yield "error", text
    # Rows that were remapped are repaired, so their number is no fault.
    _, _, is_pending, has_failed = gpu.get("RemappedRows") or (0, 0, False, False)
    if has_failed:
        text = (
            "has faulty memory that it failed to remap; take it out of service, and have it "
            "tested with dcgmi diag -r 3"
        )
        yield "error", text
    elif is_pending or gpu.get("RetiredPagesPendingStatus"):
        # Only a warning, since the driver keeps new work off that memory until the reset.
        yield "warning", f"has faulty memory that is waiting to be remapped or retired; {_RESET}"


def _other_faults(gpu: nvml.Device) -> Iterator[tuple[Severity, str]]:
    action = gpu.field(_RECOVERY_ACTION_FIELD)
    if action in _REQUIRED_RECOVERY:
        yield "error", f"needs {_REQUIRED_RECOVERY[action]} to recover from a fault; see dmesg"
    elif action:
        text = "has had a fault that it has not recovered from; see GPU Recovery Action in"
        yield "warning", f"{text} nvidia-smi -q"
    reasons = gpu.get("CurrentClocksThrottleReasons") or 0
    if causes := dict.fromkeys(cause for bit, cause in _SLOWDOWNS.items() if reasons & bit):
        yield "warning", f"is throttled by {' and '.join(causes)}"
    processes = gpu.get("ComputeRunningProcesses") or ()
    if others := [str(each.pid) for each in processes if each.pid != os.getpid()]:
        yield "warning", f"is in use by process {', '.join(others)}"
    if gpu.is_in_mig_mode:
        yield "warning", "is in MIG mode, and NCCL cannot connect MIG instances"


def why_unusable(gpu: nvml.Device) -> str | None:
    """Return the rest of a sentence about the GPU, if the calls so far show it to be unusable."""
    for code in gpu.failures.values():
        if code in nvml.FATAL:
            return nvml.FATAL[code]
    # Most drivers give this for a GPU that has fallen off the bus.
    if gpu.failures.get("DeviceGetHandleByIndex") == pynvml.NVML_ERROR_UNKNOWN:
        return "cannot be opened (Unknown Error), and has probably fallen off the bus"
    return None


def failed_calls(caller: nvml.Caller, topic: str, subject: str) -> Iterator[Fact]:
    """Yield the calls that failed for another reason than "not supported", by their error."""
    by_code: dict[int, list[str]] = {}
    for name, code in caller.failures.items():
        by_code.setdefault(code, []).append(f"nvml{name}")
    for code, names in by_code.items():
        calls = ", ".join(names)
        if code in nvml.NO_SUCH_FUNCTION:
            yield Fact(topic, f"not checked, since this driver or nvidia-ml-py lacks it: {calls}")
        else:
            text = f"{subject} was not fully checked: {calls} failed ({nvml.error_text(code)})"
            yield Fact(topic, text, "warning")
