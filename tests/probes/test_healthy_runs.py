"""Probes of healthy setups on real CPU ranks, under each engine and precision."""

import pytest
from probing import not_passed

from zdoctor.model.train_config import STRATEGIES


def test_every_engine_passes(probe):
    code, report = probe()
    assert (code, report["status"]) == (0, "pass")
    assert [each["strategy"] for each in report["runs"]] == list(STRATEGIES)
    assert [check["status"] for check in report["checks"]] == ["pass"] * 3
    for each in report["runs"]:
        assert [check["status"] for check in each["checks"]] == ["pass"] * 7
        assert (each["device"], each["world_size"], len(each["losses"])) == ("cpu", 2, 30)
        assert each["losses"] == pytest.approx(each["reference_losses"], abs=1e-5)
        assert each["resumed_losses"] == each["losses"][20:]


@pytest.mark.parametrize(
    ("precision", "gaps"),
    [("bf16", (1e-4, 1e-2)), pytest.param("fp16", (5e-6, 2e-3), marks=pytest.mark.slow)],
)
def test_half_precision_passes(probe, precision, gaps):
    """The recipe tests cover ZeRO-2 in fp16 and ZeRO-3 in bf16."""
    flags = ["--precision", precision, "--strategy", "ddp,fsdp1,fsdp2,zero0"]
    code, report = probe(*flags, faults=["cpu-has-fp16=True"])
    assert code == 0
    for each in report["runs"]:
        # The lower bound is above fp32's noise, which proves that half precision was used.
        assert gaps[0] < each["checks"][2]["gap"] < gaps[1]


def test_a_precision_that_the_hardware_lacks_is_neither_a_pass_nor_a_failure(probe):
    code, report = probe(
        "--precision", "fp16", "--strategy", "zero2", faults=["cpu-has-fp16=False"]
    )
    assert (code, report["status"]) == (2, "unknown")
    assert "does not support fp16" in report["runs"][0]["checks"][0]["detail"]


@pytest.mark.slow
def test_an_odd_number_of_ranks_and_checkpoints_on_given_storage(probe, tmp_path):
    _, report = probe("--strategy", "fsdp2,zero3", "--checkpoint-dir", "nfs", ranks=3)
    assert (not_passed(report), [*(tmp_path / "nfs").iterdir()]) == ([], [])
