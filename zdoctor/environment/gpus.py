"""Report on the NVIDIA GPUs that a job will use."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.environment import cuda_driver, driver, health, links, nvml, visibility
from zdoctor.model.environment import Fact, gibibytes
from zdoctor.model.launch import Gpu

_BF16_MIN_CAPABILITY = 8
_CUDA_S = 10.0
_UNUSABLE_REMEDY = "look for an Xid error in dmesg, and run dcgmi diag -r 2 after a reset or reboot"


def facts(torch_cuda: str | None, count: int | None, cuda: cuda_driver.Answer) -> Iterator[Fact]:
    """Yield facts about the driver and the first `count` visible GPUs.

    `torch_cuda` is the result of `software.torch_cuda`, and `cuda` that of `cuda_driver.ask`.
    """
    with nvml.started() as library:
        if "Init" in library.failures:
            yield from driver.without_nvml(library.failures["Init"], cuda)
            return
        yield from driver.versions(library, torch_cuda)
        devices = library.open_devices()
        yield from health.failed_calls(library, "driver", "the driver")
        yield from visibility.facts(devices, cuda)
        visible = visibility.visible(devices, cuda)
        # A container may list GPUs that it is not allowed to open, and CUDA then finds none.
        if any(gpu.handle is not None for gpu in visible):
            yield from driver.cuda_problems(cuda, torch_cuda)
        # This comes before any link is read: of a GPU outside the job, only opening it matters.
        for gpu in devices:
            if gpu not in visible[:count]:
                yield from _unused_gpu_facts(gpu, devices)
        node = {gpu: links.read(gpu) for gpu in devices}
        for gpu in visible[:count]:
            found = [
                _describe(node[gpu], cuda),
                *health.problems(gpu),
                *links.problems(node[gpu], [*node.values()], len(visible) == 1, cuda.status == 0),
            ]
            if why := health.why_unusable(gpu):
                yield Fact(gpu.topic, f"{gpu} {why}; {_UNUSABLE_REMEDY}", "error")
                continue
            yield from found if gpu.handle is not None else ()
            yield from health.failed_calls(gpu, gpu.topic, str(gpu))


def smallest() -> Gpu | None:
    """Return the visible GPU that has the least memory, or None if there is none."""
    with nvml.started() as library:
        devices = library.open_devices()
        cuda = cuda_driver.ask(_CUDA_S) if visibility.needs_cuda(devices) else None
        found = [
            Gpu(gpu.name or "GPU", (memory.total,))
            for gpu in visibility.visible(devices, cuda)
            if (memory := gpu.get("MemoryInfo"))
        ]
    return min(found, key=lambda gpu: gpu.sizes, default=None)


def link_gigabytes(uuid: str) -> tuple[str, float] | None:
    """Return a GPU's fastest link to other GPUs as ("NVLink" or "PCIe", GB/s in one direction).

    NVLinks are summed. `uuid` may lack its "GPU-" prefix. The result is None if it is not known.
    """
    with nvml.started() as library:
        for gpu in library.open_devices():
            if gpu.uuid == f"GPU-{str(uuid).removeprefix('GPU-')}":
                return links.fastest(links.read(gpu))
    return None


def _describe(connected: links.Links, cuda: cuda_driver.Answer) -> Fact:
    gpu = connected.gpu
    parts = [gpu.name or "unnamed"]
    if memory := gpu.get("MemoryInfo"):
        parts.append(f"{gibibytes(memory.free)} free of {gibibytes(memory.total)}")
    if gpu.capability:
        parts.append("bf16" if gpu.capability[0] >= _BF16_MIN_CAPABILITY else "no native bf16")
    parts += connected.describe()
    if gpu.uuid in cuda.uuids:
        parts.append(f"cuda:{cuda.uuids.index(gpu.uuid)}")
    return Fact(gpu.topic, ", ".join([*parts, gpu.uuid] if gpu.uuid else parts))


def _unused_gpu_facts(gpu: nvml.Device, devices: list[nvml.Device]) -> Iterator[Fact]:
    """Yield what is wrong with opening a GPU outside the job. CUDA leaves a lost GPU out."""
    if why := health.why_unusable(gpu):
        text = (
            f"{gpu} {why}. NCCL opens every GPU of the node, so it will fail even if the job does "
            f"not use this one; {_UNUSABLE_REMEDY}"
        )
        # A job on one other GPU may not use NCCL.
        yield Fact(gpu.topic, text, "warning" if visibility.may_avoid(gpu, devices) else "error")
    elif gpu.handle is None:
        yield from health.failed_calls(gpu, gpu.topic, str(gpu))
