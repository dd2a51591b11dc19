"""PCIe width, NVLinks and Fabric Manager, on sound and on faulty machines."""

import platform
from types import SimpleNamespace as Record

import pynvml
import pytest

from zdoctor.environment import gpus
from zdoctor.environment.cuda_driver import Answer


def up(count, of=18):
    return {"NvLinkState": {link: int(link < count) for link in range(of)}}


def direct(count, peers, capability=(8, 0)):
    """Return a GPU without NVSwitch, whose `count` NVLinks lead to `peers` other GPUs."""
    return {
        **up(count),
        "CudaComputeCapability": capability,
        "GpuFabricInfo": Record(state=0, status=0),
        "NvLinkRemoteDeviceType": pynvml.NVML_NVLINK_DEVICE_TYPE_GPU,
        "NvLinkRemotePciInfo": {link: Record(busId=link % peers) for link in range(count)},
    }


def lanes(count, **others):
    return {"NvLinkState": None, "GpuFabricInfo": None, "CurrPcieLinkWidth": count, **others}


GEFORCE = {"Brand": pynvml.NVML_BRAND_GEFORCE, "MaxPcieLinkGeneration": 4}
A100_ON_SWITCH = {"CudaComputeCapability": (8, 0), "GpuFabricInfo": None}
SOUND = {
    "a desktop with a narrow slot": [lanes(16, **GEFORCE), lanes(4, **GEFORCE)],
    "lanes given up while idle": [lanes(16), lanes(8, PerformanceState=8)],
    "a server with x8 slots": [lanes(8)] * 4,
    "another model with fewer lanes": [lanes(16), lanes(8, Name="NVIDIA L4")],
    "cards without bridges": [direct(0, 1)] * 4,
    "bridges that use 12 of 18 links": [direct(12, 1, (9, 0))] * 4,
    "one bridged pair and a third card": [direct(12, 1), direct(12, 1), direct(0, 1)],
    "half of a V100 board": [direct(count, 3, (7, 0)) for count in (4, 4, 5, 5)],
    "a display card beside a board": [{}, {}, lanes(16, Name="NVIDIA T400")],
    "links that sleep": [{}, {**up(0), "FieldValues": {165: 2}}],
    "A100s on NVSwitch": [{**A100_ON_SWITCH, **up(12, 12)}] * 8,
}
FAULTY = {
    "half of the lanes": ([lanes(16), lanes(8)], "warning", "uses 8 of its 16 PCIe lanes, while"),
    "a quarter, with no peer": ([lanes(4)], "warning", "uses 4 of its 16 PCIe lanes, which"),
    "one link to NVSwitch": ([{}, up(17)], "error", "has 17 NVLinks up, while GPU 0 has 18"),
    "all links to NVSwitch": ([{}, up(0)], "error", "has 0 NVLinks up"),
    "an A100's link to NVSwitch": (
        [{**A100_ON_SWITCH, **up(12)}, {**A100_ON_SWITCH, **up(10)}],
        "error",
        "has 10 NVLinks up",
    ),
    "one bridge of three": ([direct(12, 1), direct(8, 1)], "warning", "has 8 NVLinks up"),
    "cut off from a mesh": ([direct(8, 2)] * 3 + [direct(0, 1)], "warning", "has 0 NVLinks up"),
    "a whole V100 board": (
        [direct(6, 4, (7, 0))] * 7 + [direct(4, 3, (7, 0))],
        "warning",
        "has 4 NVLinks up",
    ),
    "still registering": (
        [{}, {"GpuFabricInfo": Record(state=2, status=0)}],
        "error",
        "is not registered with Fabric Manager",
    ),
    "refused by the fabric": (
        [{}, {"GpuFabricInfo": Record(state=3, status=999)}],
        "error",
        "failed to register with Fabric Manager (Unknown Error)",
    ),
}


@pytest.fixture(autouse=True)
def _on_x86(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


@pytest.mark.parametrize("name", SOUND)
def test_sound_machine_gives_no_warning(with_gpus, problems, name):
    with_gpus(*SOUND[name])
    assert problems() == []


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_link_names_its_gpu(with_gpus, problems, name):
    cards, severity, words = FAULTY[name]
    with_gpus(*cards)
    [problem], last = problems(), len(cards) - 1
    assert problem.startswith(f"{severity} GPU {last} (GPU-{last}abc) {words}")
    assert "dcgmi diag" in problem


def test_the_single_pcie_lane_of_a_gh200_is_no_fault_and_no_speed(with_gpus, problems, monkeypatch):
    with_gpus(lanes(1))
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert (problems(), gpus.link_gigabytes("0abc")) == ([], None)


def test_a_gpu_that_works_alone_does_not_need_nvswitch(with_gpus, problems, monkeypatch):
    broken = {**up(17), "GpuFabricInfo": Record(state=1, status=0)}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with_gpus({}, broken, cuda=[1])
    assert [each.split()[0] for each in problems()] == ["warning", "warning"]
    with_gpus({}, broken, cuda=Answer(802, "CUDA_ERROR_SYSTEM_NOT_READY"))
    assert problems()[-1].startswith("error GPU 1 (GPU-1abc) is not registered")


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ({}, ("NVLink", 478.116)),
        ({**direct(12, 1), "FieldValues": {90: 25000}}, ("NVLink", 300)),
        (direct(0, 1), ("PCIe", 63.008)),
        (lanes(4, **GEFORCE), ("PCIe", 7.876)),
        ({"FieldValues": None}, None),
        (lanes(None), None),
        ({"NvLinkState": pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)}, None),
    ],
)
def test_link_gigabytes(with_gpus, card, expected):
    with_gpus(lanes(1), card)
    assert gpus.link_gigabytes("GPU-1abc") == gpus.link_gigabytes("1abc") == pytest.approx(expected)
    assert gpus.link_gigabytes("2abc") is None
