"""Work out which of NVML's GPUs a job will use."""

from __future__ import annotations

import os
from collections.abc import Iterator

from zdoctor.environment.cuda_driver import Answer
from zdoctor.environment.nvml import Device
from zdoctor.model.environment import Fact

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def needs_cuda(devices: list[Device]) -> bool:
    """Return whether only CUDA can tell which GPUs the numbers in CUDA_VISIBLE_DEVICES mean.

    NVML counts GPUs in PCI order. CUDA counts the fastest first, equal ones in PCI order, and not
    those that it cannot open.
    """
    is_reordered = (
        os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and len({gpu.name for gpu in devices}) > 1
    )
    has_numbers = any(entry.isdecimal() for entry in _entries() or ())
    return has_numbers and (is_reordered or any(gpu.handle is None for gpu in devices))


def visible(devices: list[Device], cuda: Answer | None) -> list[Device]:
    """Return the GPUs that a job will use, in CUDA's order, or all if that is not known."""
    if cuda and cuda.status == 0:
        return [gpu for uuid in dict.fromkeys(cuda.uuids) for gpu in devices if gpu.uuid == uuid]
    return devices if _entries() is None or needs_cuda(devices) else _selected(devices)[0]


def may_avoid(gpu: Device, devices: list[Device]) -> bool:
    """Return whether CUDA_VISIBLE_DEVICES asks for at most one GPU, and surely not for `gpu`."""
    entries, (selected, unmatched) = _entries(), _selected(devices)
    is_another = gpu not in selected and (unmatched is None or unmatched.startswith("MIG-"))
    return entries is not None and len(entries) <= 1 and is_another


def facts(devices: list[Device], cuda: Answer) -> Iterator[Fact]:
    """Yield facts about CUDA_VISIBLE_DEVICES, and about GPUs that only NVML or CUDA lists."""
    if _VARIABLE in os.environ:
        yield Fact(_VARIABLE, repr(os.environ[_VARIABLE]))
    unmatched = _selected(devices)[1]
    if unmatched is not None and unmatched.startswith("MIG-"):
        if not visible(devices, cuda):
            yield Fact(_VARIABLE, "it names a MIG instance, which is not inspected")
        return
    if unmatched is not None:
        text = (
            f"{_VARIABLE} contains {unmatched!r}, which matches no GPU (this machine has "
            f"{len(devices)}), so CUDA ignores it and every later entry"
        )
        yield Fact(_VARIABLE, text, "warning")
    if cuda.status == 0:
        yield from _disagreements(devices, cuda)
    elif needs_cuda(devices):
        yield Fact(_VARIABLE, "only CUDA knows which GPUs these are, so all were inspected")


def _disagreements(devices: list[Device], cuda: Answer) -> Iterator[Fact]:
    known = {gpu.uuid for gpu in devices}
    for number, uuid in enumerate(cuda.uuids):
        if uuid not in known:
            text = f"cuda:{number} ({uuid}) is not among NVML's GPUs, so it was not checked"
            yield Fact("driver", text, "warning")
    if _VARIABLE in os.environ or any(gpu.is_in_mig_mode for gpu in devices):
        return
    for gpu in devices:
        if gpu.handle is not None and gpu.uuid and gpu.uuid not in cuda.uuids:
            text = f"{gpu} is listed by NVML but not by CUDA, so no job can use it; see dmesg"
            yield Fact(gpu.topic, text, "warning")


def _entries() -> list[str] | None:
    if (setting := os.environ.get(_VARIABLE)) is None:
        return None
    entries = [each.strip() for each in setting.rstrip(", ").split(",")]
    return [] if entries in ([""], ["-1"]) else entries


def _selected(devices: list[Device]) -> tuple[list[Device], str | None]:
    """Return the GPUs that the variable names, up to the first entry that names none, and that."""
    selected: list[Device] = []
    for entry in _entries() or ():
        matches = [
            gpu
            for gpu in devices
            if (entry.isdecimal() and int(entry) == gpu.index)
            or (entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry))
        ]
        if len(matches) != 1:
            return selected, entry
        selected += [gpu for gpu in matches if gpu not in selected]
    return selected, None
