"""The driver's and each GPU's health, against a fake NVML and against recorded responses."""

import json
import re
import threading
from collections import defaultdict
from types import SimpleNamespace as Record

import pynvml
import pytest
from pynvml import NVMLError
from support import ROOT

from zdoctor import environment
from zdoctor.cli.main import main
from zdoctor.environment import driver, gpus
from zdoctor.environment.cuda_driver import Answer

LOST = NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
UNKNOWN = NVMLError(pynvml.NVML_ERROR_UNKNOWN)
DENIED = NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
UNSUPPORTED = NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def raising(error):
    def call(*_):
        raise error

    return call


def test_healthy_gpus_give_no_warning(with_gpus, problems, gpu_facts):
    with_gpus({}, {"RemappedRows": (3, 2, 0, 0)})
    assert problems() == problems("12.9") == problems("11.8") == []
    assert gpu_facts()[2].text == (
        "NVIDIA H100, 79.0 GiB free of 80.0 GiB, bf16, PCIe 5 x16, 18 NVLinks to NVSwitch, "
        "cuda:1, GPU-1abc"
    )


def test_a_gpu_that_supports_nothing_gives_no_warning(with_gpus, gpu_facts, monkeypatch):
    with_gpus({})
    kept = ("nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex", "nvmlDeviceGetUUID")
    for name in dir(pynvml):
        if name.startswith("nvmlDeviceGet") and name not in kept:
            monkeypatch.setattr(pynvml, name, raising(UNSUPPORTED))
    assert [(f.text, f.severity) for f in gpu_facts()[1:]] == [("unnamed, cuda:0, GPU-0abc", None)]


@pytest.mark.parametrize(
    ("answers", "severity", "words"),
    [
        ({"TotalEccErrors": 3}, "error", "has had 3 uncorrected ECC errors"),
        ({"RemappedRows": (0, 8, 0, 1)}, "error", "has faulty memory that it failed to remap"),
        ({"RemappedRows": (0, 1, 1, 0)}, "warning", "has faulty memory that is waiting"),
        ({"RetiredPagesPendingStatus": 1}, "warning", "has faulty memory that is waiting"),
        ({"FieldValues": {230: 1}}, "error", "needs a reset"),
        ({"FieldValues": {230: 2}}, "error", "needs a reboot"),
        ({"FieldValues": {230: 4}}, "warning", "has had a fault"),
        ({"CurrentClocksThrottleReasons": 0x60}, "warning", "is throttled by heat"),
        ({"ComputeRunningProcesses": [Record(pid=1)]}, "warning", "is in use by process 1"),
        ({"MigMode": (1, 1), "NvLinkState": 0}, "warning", "is in MIG mode"),
        ({"MemoryInfo": LOST}, "error", "has fallen off the bus"),
        ({"NvLinkState": LOST}, "error", "has fallen off the bus"),
        ({"FieldValues": {230: LOST}}, "error", "has fallen off the bus"),
        ({"TotalEccErrors": NVMLError(16)}, "error", "needs a reset before"),
        (
            {"RemappedRows": DENIED, "TotalEccErrors": DENIED},
            "warning",
            "was not fully checked: nvmlDeviceGetTotalEccErrors, nvmlDeviceGetRemappedRows failed "
            "(Insufficient Permissions)",
        ),
        ({"NvLinkState": UNKNOWN}, "warning", "was not fully checked: nvmlDeviceGetNvLinkState"),
    ],
)
def test_faulty_gpu_is_named_only_if_it_is_visible(
    with_gpus, problems, monkeypatch, answers, severity, words
):
    with_gpus({}, answers)
    [problem] = problems()
    assert problem.startswith(f"{severity} GPU 1 (GPU-1abc) {words}")
    assert main(["env"]) == (severity == "error")
    assert problems(count=1) == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with_gpus({}, answers, cuda=[0])
    assert problems() == []


@pytest.mark.parametrize("error", [LOST, UNKNOWN], ids=["lost", "unknown"])
@pytest.mark.parametrize(
    ("setting", "listed", "severity"),
    [
        (None, [0, 1], "error"),
        ("0,1", [0, 1], "error"),
        ("1,2", [1], "error"),
        ("2", Answer(100, "CUDA_ERROR_NO_DEVICE"), "error"),
        ("0", [0], "warning"),
    ],
)
def test_lost_gpu_is_reported_though_cuda_leaves_it_out(
    with_gpus, problems, monkeypatch, error, setting, listed, severity
):
    with_gpus({}, {}, {"HandleByIndex": error}, cuda=listed)
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    [problem] = (each for each in problems(count=2) if "GPU 2" in each)
    assert re.match(rf"{severity} GPU 2 \(UUID unknown\) .*fallen off the bus.*dcgmi diag", problem)


def test_lost_gpu_gets_its_uuid_from_the_kernel_module(with_gpus, problems, tmp_path):
    sound, lost = (f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "ab")
    for bus, uuid in enumerate([sound, lost]):
        (folder := tmp_path / "gpus" / f"0000:0{bus}:00.0").mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t\t NVIDIA H100\nGPU UUID: \t {uuid}\n")
    with_gpus({"UUID": sound}, {"HandleByIndex": LOST}, cuda=Answer(0, uuids=(sound,)))
    [problem] = problems()
    assert problem.startswith(f"error GPU 1 ({lost}) has fallen off the bus")


def test_a_gpu_that_may_not_be_opened_is_no_error(with_gpus, problems):
    with_gpus({"HandleByIndex": DENIED}, cuda=Answer(100, "CUDA_ERROR_NO_DEVICE"))
    assert problems() == [
        "warning GPU 0 (UUID unknown) was not fully checked: nvmlDeviceGetHandleByIndex failed "
        "(Insufficient Permissions)"
    ]


def test_a_function_that_is_missing_is_said_without_a_warning(with_gpus, gpu_facts, monkeypatch):
    too_old = NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    unknown_field = NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
    with_gpus({"GpuFabricInfo": too_old, "FieldValues": {230: unknown_field}})
    monkeypatch.delattr(pynvml, "nvmlDeviceGetRemappedRows")
    mismatch = raising(pynvml.NVMLLibraryMismatchError())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", mismatch)
    found = gpu_facts()
    assert not any(fact.severity for fact in found)
    assert found[-1].text.startswith("not checked")
    named = re.findall(r"nvmlDeviceGet(\w+)", found[-1].text)
    assert sorted(named) == ["ComputeRunningProcesses", "GpuFabricInfo", "RemappedRows"]


@pytest.mark.parametrize(
    ("code", "listed", "severity", "words"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, [], None, "no NVIDIA driver"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, [], None, "no NVIDIA driver"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, [0], "warning", "no GPU was checked"),
        (pynvml.NVML_ERROR_UNKNOWN, [], "warning", "no GPU was checked"),
        (pynvml.NVML_ERROR_NO_PERMISSION, [], "warning", "no GPU was checked"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, [], "error", "versions differ"),
        (pynvml.NVML_ERROR_GPU_IS_LOST, [], "error", "fallen off the bus"),
    ],
)
def test_nvml_that_does_not_start(with_gpus, gpu_facts, monkeypatch, code, listed, severity, words):
    with_gpus({}, cuda=listed)
    monkeypatch.setattr(pynvml, "nvmlInit", raising(NVMLError(code)))
    fact = gpu_facts()[0]
    assert fact.severity == severity and words in fact.text
    assert gpus.smallest() is gpus.link_gigabytes("GPU-0abc") is None


def test_amd_gpus_are_said_to_be_unchecked(with_gpus, gpu_facts, monkeypatch, tmp_path):
    with_gpus()
    monkeypatch.setattr(pynvml, "nvmlInit", raising(NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    monkeypatch.setattr(driver, "_AMD_DEVICE", tmp_path)
    assert [fact.severity for fact in gpu_facts("")] == [None, None]
    assert gpu_facts("")[1].text.startswith("AMD GPUs are not inspected")


def test_gpus_that_cannot_be_counted_are_a_warning(with_gpus, problems, monkeypatch):
    with_gpus()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", raising(UNKNOWN))
    assert problems() == [
        "warning the driver was not fully checked: nvmlDeviceGetCount failed (Unknown Error)"
    ]


def test_torch_and_the_driver_conflict(with_gpus, problems):
    with_gpus({}, version=12020)
    assert "built for CUDA 13.0, but the driver supports up to 12.2" in problems("13.0")[0]
    assert "a build without CUDA" in problems("")[0]


def test_cuda_that_does_not_start_shows_a_missing_fabric_manager_on_a100(with_gpus, problems):
    a100 = {"CudaComputeCapability": (8, 0), "GpuFabricInfo": None}
    with_gpus(a100, a100)
    assert problems() == []
    with_gpus(a100, a100, cuda=Answer(802, "CUDA_ERROR_SYSTEM_NOT_READY"))
    [problem] = problems()
    assert problem.startswith("error CUDA cannot start (error 802") and "Fabric Manager" in problem
    assert not any(each.startswith("error") for each in problems(""))
    with_gpus(a100, cuda=Answer(None, "it did not answer"))
    assert problems() == ["warning whether CUDA starts is not known: it did not answer"]


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/data/nvml/*.json")), ids=lambda path: path.stem
)
def test_recorded_healthy_gpu_gives_no_warning(file, with_gpus, gpu_facts, monkeypatch):
    # A call that the recording lacks counts as not supported.
    recorded = defaultdict(lambda: {"error": UNSUPPORTED.value}, json.loads(file.read_text()))
    uuid = recorded.setdefault("nvmlDeviceGetUUID", "GPU-0abc")

    def replayed(name):
        def ask(*arguments):
            numbers = arguments[1][0] if name == "nvmlDeviceGetFieldValues" else arguments
            answer = recorded[" ".join([name, *(str(e) for e in numbers if isinstance(e, int))])]
            if isinstance(answer, dict) and "error" in answer:
                raise NVMLError(answer["error"])
            if name == "nvmlDeviceGetGpuFabricInfo":
                info = arguments[1].contents
                info.state, info.status = answer["state"], answer["status"]
            return json.loads(json.dumps(answer), object_hook=lambda fields: Record(**fields))

        return ask

    with_gpus(cuda=Answer(0, uuids=(uuid,)))
    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            monkeypatch.setattr(pynvml, name, replayed(name))
    version, gpu = gpu_facts("13.0")
    assert (version.severity, gpu.severity) == (None, None)
    assert version.text.endswith("for CUDA up to 13.0")
    assert re.fullmatch(rf"NVIDIA {file.stem.upper()}.* GiB, bf16, PCIe 5 x16.*", gpu.text)


def test_a_driver_that_hangs_is_an_error_unless_time_was_short(with_gpus, monkeypatch, tmp_path):
    with_gpus({})
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: threading.Event().wait())
    monkeypatch.setattr(environment, "_NVML_S", 0.1)
    for timeout_s, severity in [(60, "error"), (0.05, "warning")]:
        found = environment.inspect(tmp_path, None, timeout_s).facts
        assert [fact.severity for fact in found if "did not respond" in fact.text] == [severity]
    # The threads that hang hold no lock that a later call needs.
    with_gpus({})
    assert gpus.smallest().name == "NVIDIA H100"


def test_an_exception_while_inspecting_is_a_warning(with_gpus, monkeypatch, tmp_path):
    with_gpus({})
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", raising(TypeError("no")))
    [fact] = (each for each in environment.inspect(tmp_path).facts if "TypeError" in each.text)
    assert fact.severity == "warning"
