"""Matching CUDA's GPUs with NVML's."""

from types import SimpleNamespace as Record

import pytest

from zdoctor.environment import gpus
from zdoctor.environment.cuda_driver import Answer

SLOW = {"Name": "NVIDIA T4", "MemoryInfo": Record(free=0, total=16 << 30), "TotalEccErrors": 1}
NO_ANSWER = Answer(None, "it did not answer")


@pytest.fixture
def inspected(gpu_facts):
    return lambda **named: [
        fact.topic for fact in gpu_facts(**named) if fact.topic[:3] == "GPU" and not fact.severity
    ]


def test_numbers_mean_cudas_order(with_gpus, problems, inspected, monkeypatch):
    with_gpus(SLOW, {}, cuda=[1, 0])
    assert inspected(count=1) == ["GPU 1"]
    assert gpus.smallest().name == "NVIDIA T4"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with_gpus(SLOW, {}, cuda=[1])
    assert (inspected(), problems(), gpus.smallest().name) == (["GPU 1"], [], "NVIDIA H100")


@pytest.mark.parametrize(
    ("first", "setting", "order", "expected"),
    [
        ({}, "2,1", "", ["GPU 2", "GPU 1"]),
        ({}, "1,9,2", "", ["GPU 1"]),
        ({}, "", "", []),
        ({}, "-1", "", []),
        (SLOW, "GPU-2a", "", ["GPU 2"]),
        (SLOW, "0", "PCI_BUS_ID", ["GPU 0"]),
        (SLOW, "0", "", ["GPU 0", "GPU 1", "GPU 2"]),
    ],
)
def test_without_cuda_the_variable_is_read_where_it_is_clear(
    with_gpus, inspected, monkeypatch, first, setting, order, expected
):
    with_gpus(first, {}, {}, cuda=NO_ANSWER)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert inspected() == expected


def test_hiding_every_gpu_is_no_fault(with_gpus, problems, monkeypatch):
    with_gpus({}, cuda=Answer(100, "CUDA_ERROR_NO_DEVICE"))
    assert problems()[0].startswith("error CUDA cannot start (error 100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert problems() == []


def test_an_entry_that_matches_no_gpu(with_gpus, problems, monkeypatch):
    with_gpus({})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    [problem] = problems()
    assert "contains '1', which matches no GPU (this machine has 1)" in problem


def test_a_gpu_that_only_one_library_lists(with_gpus, problems):
    with_gpus({}, {}, cuda=[0, 5])
    assert [each.partition(",")[0] for each in problems()] == [
        "warning cuda:1 (GPU-5abc) is not among NVML's GPUs",
        "warning GPU 1 (GPU-1abc) is listed by NVML but not by CUDA",
    ]


def test_a_mig_instance_is_said_to_be_unchecked(with_gpus, gpu_facts, monkeypatch):
    with_gpus({"MigMode": (1, 1)}, cuda=[7])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-7abc")
    last = gpu_facts()[-1]
    assert (last.text, last.severity) == ("it names a MIG instance, which is not inspected", None)
