"""`zdoctor env`. A sick GPU's answers are made up; scripts/record_nvml.py recorded the others."""

import json
import re
import threading
from types import SimpleNamespace as Record

import pynvml
import pytest
from support import ROOT, run

from zdoctor import environment
from zdoctor.cli.main import main
from zdoctor.environment import gpus, software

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
    """Each GPU is a dictionary of answers. What it lacks is not supported."""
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


def test_this_machine_as_json_without_importing_torch():
    done = run(
        "env", "--format", "json", "--fail-on", "never", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["versions"]["deepspeed"]) == (0, "0.20.3")
    assert {"driver", "memory", "disk", "open files"} <= {f["topic"] for f in report["facts"]}
    assert "| torch" not in done.stderr


def test_torchs_cuda_is_read_as_torch_has_it():
    import torch

    assert software.torch_cuda() == (torch.version.cuda or "")


def test_a_healthy_gpu_and_one_that_supports_no_call_raise_no_alarm(with_gpus):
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
        ({"MigMode": (1, 1)}, "warning GPU 1 is split by MIG"),
    ],
)
def test_a_sick_gpu_is_named_if_it_is_visible(with_gpus, monkeypatch, answers, sentence):
    with_gpus(HEALTHY, {**HEALTHY, **answers})
    [problem] = problems()
    assert problem.startswith(sentence)
    assert main(["env"]) == sentence.startswith("error")
    for visible, count in [("0", 0), ("GPU-1a", 1), ("", 0)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert len(problems()) == count


def test_conflicts_of_the_driver_and_of_the_variable(with_gpus, monkeypatch):
    with_gpus(HEALTHY, cuda=12020)
    assert "built for CUDA 13.0, and the driver supports up to 12.2" in problems("13.0")[0]
    assert "a build without CUDA" in problems("")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "has '1', which is none of 1 GPUs" in problems()[0]


def test_a_toolkit_of_another_major_release_builds_no_op(tmp_path, monkeypatch):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert [[*software.build_tools(cuda)][-1].severity for cuda in ("12.8", "11.7")] == [
        "warning",
        None,
    ]


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("tests/data/nvml/*.json")), ids=lambda path: path.stem
)
def test_the_answers_of_a_real_healthy_gpu_raise_no_alarm(file, monkeypatch):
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
    assert "has not answered" in error.text
