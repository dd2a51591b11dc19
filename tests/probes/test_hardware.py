"""The checks on the devices and the collectives."""

import pytest
import torch
from probing import failures
from support import write

import zdoctor
from zdoctor.launch.outcome import Outcome
from zdoctor.probes import hardware
from zdoctor.probes.worker import devices as worker


def test_a_wrong_matmul_and_a_wrong_collective_name_their_ranks(probe):
    code, report = probe("--strategy", "ddp", faults=["multiplies-wrongly", "broadcasts-wrongly"])
    assert (code, report["status"], report["runs"][0]["status"]) == (1, "fail", "pass")
    found = failures(report)
    assert [(name, check["ranks"]) for name, check in found.items()] == [
        ("arithmetic", [1]),
        ("collectives", [0]),
    ]
    assert found["collectives"]["detail"].startswith("broadcast returned a wrong result")


def test_a_gpu_is_slow_only_compared_with_the_same_model():
    def slow(*timings):
        products = [
            {"kind": "product", "rank": rank, "is_right": True, "gpu": gpu, "seconds": seconds}
            for rank, (gpu, seconds) in enumerate(timings)
        ]
        return hardware.arithmetic(Outcome([], products), len(timings)).ranks

    assert slow(("H100", 1.0), ("H100", 2.6), ("H100", 1.2)) == (1,)
    assert slow(("H100", 1.0), ("T4", 9.0)) == slow((None, 1.0), (None, 9.0)) == ()


def test_share_gpu_needs_a_gpu():
    for devices, message in [({"cpu": 2}, "not --cpu"), ({"gpus": 8}, "needs a GPU")]:
        with pytest.raises(zdoctor.UsageError, match=message):
            zdoctor.probe(share_gpu=True, **devices)


@pytest.mark.parametrize("bit", [0, 1])
def test_a_stuck_bit_in_memory_is_found(bit, monkeypatch):
    made, empty_like = [], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda e: made.append(empty_like(e)) or made[-1])
    monkeypatch.setattr(worker, "_LOAD_S", 0.02)

    def stick():
        made[2][77] = made[2][77] & ~8 | bit << 3

    assert worker.check_memory(torch.device("cpu"), 1 << 20, stick) == (1 << 19, 1)
    assert worker.check_memory(torch.device("cpu"), 1 << 20, lambda: None) == (1 << 19, 0)


def test_the_memory_check_blames_the_gpu_and_spares_one_that_is_in_use():
    def check(*tests):
        events = [
            {"kind": "memory-test", "rank": rank, "tested": tested, "total": 100, "wrong": wrong}
            for rank, (tested, wrong) in enumerate(tests)
        ]
        found = hardware.memory(Outcome([], events), len(tests))
        return found.status, found.ranks

    assert check((88, 0), (88, 3)) == ("fail", (1,))
    assert check((88, 0), (0, 0)) == ("skipped", (1,))
    assert check((88, 0), (88, 0)) == ("pass", ())


def test_the_least_bandwidth_is_enforced(probe):
    code, report = probe("--strategy", "ddp", "--min-bandwidth", "5000")
    detail = failures(report)["collectives"]["detail"]
    assert (code, report["runs"][0]["status"]) == (1, "pass")
    assert detail.startswith("--min-bandwidth is 5000 GB/s, but all_reduce reaches")
    assert "at 4 KiB" in detail


@pytest.mark.parametrize(
    ("variables", "setup", "why"),
    [
        ({"SLURM_JOB_GPUS": "0,1"}, "accelerator: auto", "SLURM has allocated 2"),
        ({}, "accelerator: gpu", "the setup asks for GPUs at job.yaml:2"),
    ],
)
def test_gpus_that_should_be_there_are_not_replaced_by_the_cpu(
    variables, setup, why, tmp_path, monkeypatch
):
    for name, value in (variables | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"job.yaml": f"trainer:\n  {setup}\n  strategy: ddp\n"})
    report = zdoctor.probe("job.yaml", log_dir="logs")
    [failed] = (check for check in report.checks if check.status == "fail")
    assert (report.status, failed.name) == ("fail", "gpus")
    assert failed.detail.startswith(why)
    assert "ran with" not in report.to_text()
