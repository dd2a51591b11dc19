"""GPU health checks against a mocked NVML.

The faulty GPUs are invented. scripts/record_nvml.py recorded the real ones in tests/data/nvml.
"""

import json
import re
import threading
from types import SimpleNamespace as Record

import pynvml
import pytest
from support import ROOT

from zdoctor import environment
from zdoctor.cli.main import main
from zdoctor.environment import gpus

HEALTHY = {
    "Name": "NVIDIA H100",
    "MemoryInfo": Record(free=79 << 30, total=80 << 30),
    "CudaComputeCapability": (9, 0),
    "CurrPcieLinkWidth": 16,
    "MaxPcieLinkWidth": 16,
    "MaxPcieLinkGeneration": 5,
    "NvLinkState": 1,
    "TotalEccErrors": 0,
    # Idle, and at its power cap.
    "CurrentClocksThrottleReasons": 0x5,
    "ComputeRunningProcesses": [],
    "MigMode": (0, 0),
}


@pytest.fixture
def with_gpus(monkeypatch):
    """Return a function that mocks NVML. Each GPU is a dict of results; other calls fail."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*cards, cuda=12080):
        def answer(name):
            def ask(card, *_):
                if name not in card:
                    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
                return card[name]

            return ask

        calls = {f"DeviceGet{name}": answer(name) for name in (*HEALTHY, "UUID")}
        calls.update(Init=bool, Shutdown=bool, SystemGetDriverVersion=lambda: b"570.1")
        calls.update(SystemGetCudaDriverVersion=lambda: cuda, DeviceGetCount=lambda: len(cards))
        calls["DeviceGetHandleByIndex"] = lambda n: {"UUID": f"GPU-{n}abc", **cards[n]}
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    return install


def problems(cuda="12.8"):
    return [f"{fact.severity} {fact.text}" for fact in gpus.facts(cuda, None) if fact.severity]


def test_healthy_gpu_and_unsupported_calls_give_no_warning(with_gpus):
    with_gpus(HEALTHY, {})
    assert problems() == problems("12.9") == problems("11.8") == []
    assert [fact.text for fact in gpus.facts("12.8", None)][1:] == [
        "NVIDIA H100, 79.0 GiB free of 80.0 GiB, bf16, PCIe 5 x16, 18 NVLinks",
        "unnamed",
    ]


@pytest.mark.parametrize(
    ("answers", "sentence"),
    [
        ({"TotalEccErrors": 3}, "error GPU 1 has had 3 uncorrected ECC errors"),
        ({"CurrentClocksThrottleReasons": 0x60}, "warning GPU 1 is throttled by heat"),
        ({"ComputeRunningProcesses": [Record(pid=1)]}, "warning GPU 1 is in use by process 1"),
        ({"MigMode": (1, 1)}, "warning GPU 1 is in MIG mode"),
    ],
)
def test_faulty_gpu_is_reported_only_if_it_is_visible(with_gpus, monkeypatch, answers, sentence):
    with_gpus(HEALTHY, {**HEALTHY, **answers})
    [problem] = problems()
    assert problem.startswith(sentence)
    assert main(["env"]) == sentence.startswith("error")
    for visible, count in [("0", 0), ("GPU-1a", 1), ("", 0)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert len(problems()) == count


def test_driver_and_cuda_visible_devices_conflicts(with_gpus, monkeypatch):
    with_gpus(HEALTHY, cuda=12020)
    assert "built for CUDA 13.0, but the driver supports up to 12.2" in problems("13.0")[0]
    assert "a build without CUDA" in problems("")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "contains '1', which matches no GPU (this machine has 1)" in problems()[0]


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/data/nvml/*.json")), ids=lambda path: path.stem
)
def test_recorded_healthy_gpu_gives_no_warning(file, monkeypatch):
    recorded = json.loads(file.read_text())

    def replayed(name):
        def ask(*arguments):
            answer = recorded[" ".join([name, *(str(e) for e in arguments if e != "handle")])]
            if isinstance(answer, dict) and "error" in answer:
                raise pynvml.NVMLError(answer["error"])
            return Record(**answer) if isinstance(answer, dict) else answer

        return ask

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in {key.split()[0] for key in recorded}:
        monkeypatch.setattr(pynvml, name, replayed(name))
    for name in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(pynvml, name, bool)
    driver, gpu = gpus.facts("13.0", None)
    assert (driver.severity, gpu.severity) == (None, None)
    assert driver.text.endswith("for CUDA up to 13.0")
    assert re.fullmatch(rf"NVIDIA {file.stem.upper()}.* GiB, bf16, PCIe 5 x16.*", gpu.text)


def test_a_driver_that_hangs_is_an_error(with_gpus, monkeypatch, tmp_path):
    with_gpus(HEALTHY)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: threading.Event().wait())
    monkeypatch.setattr(environment, "_NVML_S", 0.1)
    [error] = (fact for fact in environment.inspect(tmp_path).facts if fact.severity == "error")
    assert "did not respond" in error.text
