"""Read a GPU's PCIe link and NVLinks, and compare them with those of other GPUs of its model."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import dataclass

import pynvml

from zdoctor.environment.nvml import Device, error_text
from zdoctor.model.environment import Fact, Severity

_MAX_NVLINKS = 36
# NVML's field identifiers.
_COMMON_SPEED, _LINK_SPEED, _LINK_STATE = 90, 164, 165
_ACTIVE_OR_ASLEEP = (1, 2)
_FABRIC_COMPLETED = 3
# Of one lane in one direction, by generation, after line encoding.
_PCIE_GIGABYTES = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563}
_DATA_CENTER_BRANDS = (pynvml.NVML_BRAND_TESLA, pynvml.NVML_BRAND_NVIDIA)
_SLOWEST_WORKING_STATE = pynvml.NVML_PSTATE_2
_CUBE_MESH_GPUS = 8


@dataclass(frozen=True)
class Links:
    """The links of one GPU. A number that NVML did not give is 0."""

    gpu: Device
    generation: int
    lanes: int
    max_lanes: int
    # The NVML device type at the other end of each NVLink that is up, by the link's number.
    nvlinks: dict[int, int | None]

    @property
    def has_switch(self) -> bool:
        return pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH in self.nvlinks.values() or bool(
            self.nvlinks and self.gpu.fabric
        )

    @property
    def is_nvlink_count_known(self) -> bool:
        return "DeviceGetNvLinkState" not in self.gpu.failures

    def describe(self) -> Iterator[str]:
        if self.lanes and self.generation:
            of_more = f" of x{self.max_lanes}" * (self.lanes < self.max_lanes)
            yield f"PCIe {self.generation} x{self.lanes}{of_more}"
        if self.nvlinks:
            yield f"{len(self.nvlinks)} NVLinks" + " to NVSwitch" * self.has_switch


def read(gpu: Device) -> Links:
    return Links(
        gpu,
        # Not the current generation, since an idle GPU drops to a lower one.
        gpu.get("MaxPcieLinkGeneration") or 0,
        gpu.get("CurrPcieLinkWidth") or 0,
        gpu.get("MaxPcieLinkWidth") or 0,
        {
            link: gpu.get("NvLinkRemoteDeviceType", link, may_not_exist=True)
            for link in range(_MAX_NVLINKS)
            if _is_up(gpu, link)
        },
    )


def _is_up(gpu: Device, link: int) -> bool:
    state = gpu.get("NvLinkState", link, may_not_exist=True)
    # An idle link may sleep to save power, which only the field tells from being down.
    return state is not None and (bool(state) or gpu.field(_LINK_STATE, link) in _ACTIVE_OR_ASLEEP)


def fastest(links: Links) -> tuple[str, float] | None:
    """Return the kind of the GPU's fastest link to other GPUs, and its GB/s in one direction."""
    gpu, to_cpu = links.gpu, pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU
    if not links.is_nvlink_count_known:
        return None
    if to_gpus := [link for link, end in links.nvlinks.items() if end != to_cpu]:
        megabytes = [gpu.field(_LINK_SPEED, link) or gpu.field(_COMMON_SPEED) for link in to_gpus]
        return ("NVLink", sum(megabytes) / 1000) if all(megabytes) else None
    if links.generation not in _PCIE_GIGABYTES or not links.lanes or _may_bypass_pcie(links):
        return None
    return "PCIe", links.lanes * _PCIE_GIGABYTES[links.generation]


def _may_bypass_pcie(links: Links) -> bool:
    """Return whether the CPU may be a Grace or POWER9, whose GPUs need only a token PCIe link."""
    return links.lanes <= 2 and platform.machine() != "x86_64"


def problems(links: Links, node: list[Links], is_alone: bool, cuda_starts: bool) -> Iterator[Fact]:
    """Yield what is wrong with one GPU's links, given those of every GPU of the `node`.

    `is_alone` says that CUDA sees only this GPU, which can then work without its NVLinks.
    """
    gpu = links.gpu
    alike = [each for each in node if gpu.name and each.gpu.name == gpu.name]
    yield from _pcie_problems(links, alike)
    # MIG mode turns a GPU's NVLinks off.
    if links.is_nvlink_count_known and not gpu.is_in_mig_mode:
        yield from _nvlink_problems(links, alike, is_alone)
    is_needed = not cuda_starts or (bool(links.nvlinks) and not is_alone)
    yield from _fabric_problems(gpu, "error" if is_needed else "warning")


def _pcie_problems(links: Links, alike: list[Links]) -> Iterator[Fact]:
    gpu = links.gpu
    if not 0 < links.lanes < links.max_lanes or _may_bypass_pcie(links):
        return
    # Desktop boards have narrow slots by design, and some GPUs give up lanes while idle.
    state = gpu.get("PerformanceState")
    if gpu.get("Brand") not in _DATA_CENTER_BRANDS or state not in range(
        _SLOWEST_WORKING_STATE + 1
    ):
        return
    widest = max(alike, key=lambda each: each.lanes, default=links)
    if widest.lanes > links.lanes:
        beside = f", while {widest.gpu.topic} uses {widest.lanes}"
    elif links.lanes * 2 < links.max_lanes:
        beside = ""
    else:
        # Many servers give every GPU half of its lanes.
        return
    text = (
        f"{gpu} uses {links.lanes} of its {links.max_lanes} PCIe lanes{beside}, which slows its "
        "copies to the host and the network; unless its slot is that narrow, have it reseated, "
        "and measure it with dcgmi diag -r 2"
    )
    yield Fact(gpu.topic, text, "warning")


def _nvlink_problems(links: Links, alike: list[Links], is_alone: bool) -> Iterator[Fact]:
    # A link that is down is no fault in itself: many cards have more links than they can connect.
    gpu, best = links.gpu, max(alike, key=lambda each: len(each.nvlinks), default=links)
    if len(links.nvlinks) >= len(best.nvlinks):
        return
    if not best.has_switch and _may_be_wired_unevenly(links, best, len(alike)):
        return
    consequence = (
        "Every GPU has the same links to NVSwitch, so some have failed, and NCCL will fail or slow "
        "down"
        if best.has_switch
        else "That slows every collective"
    )
    text = (
        f"{gpu} has {len(links.nvlinks)} NVLinks up, while {best.gpu.topic} has "
        f"{len(best.nvlinks)}. {consequence}; see nvidia-smi nvlink -s, and run dcgmi diag -r 2"
    )
    yield Fact(gpu.topic, text, "error" if best.has_switch and not is_alone else "warning")


def _may_be_wired_unevenly(links: Links, best: Links, gpu_count: int) -> bool:
    """Return whether a sound machine without NVSwitch can give `links` fewer links than `best`."""
    if links.gpu.capability and links.gpu.capability[0] < 8 and gpu_count < _CUBE_MESH_GPUS:
        # A VM with part of an eight-GPU P100 or V100 board loses the links to the other GPUs.
        return True
    if links.nvlinks:
        return False
    # A card may have no bridge beside a pair that has one.
    ends = (best.gpu.get("NvLinkRemotePciInfo", link) for link in best.nvlinks)
    return len({end.busId for end in ends if end}) <= 1


def _fabric_problems(gpu: Device, severity: Severity) -> Iterator[Fact]:
    fabric = gpu.fabric
    if fabric is None or (fabric.state == _FABRIC_COMPLETED and not fabric.status):
        return
    what = (
        f"failed to register with Fabric Manager ({error_text(fabric.status)})"
        if fabric.state == _FABRIC_COMPLETED
        else "is not registered with Fabric Manager"
    )
    text = (
        f"{gpu} {what}, so it cannot use NVSwitch; check the nvidia-fabricmanager service on the "
        "host, then run dcgmi diag -r 1"
    )
    yield Fact(gpu.topic, text, severity)
