"""The checks on the devices and the collectives."""

import pytest
from probing import failures

import zdoctor
from zdoctor.launch.outcome import Outcome
from zdoctor.probes import hardware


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
