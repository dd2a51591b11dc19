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
    code, report = probe(*flags)
    assert code == 0
    for each in report["runs"]:
        # The lower bound is above fp32's noise, which proves that half precision was used.
        assert gaps[0] < each["checks"][2]["gap"] < gaps[1]


@pytest.mark.older
def test_lightning_with_zero2_in_fp16_runs_on_a_cpu_that_lacks_fp16(probe, tmp_path):
    config = "trainer:\n  strategy: deepspeed_stage_2\n  precision: 16-mixed\n"
    (tmp_path / "job.yaml").write_text(config)
    _, report = probe("job.yaml", faults=["cpu-has-fp16=False"])
    assert (not_passed(report), report["runs"][0]["trainer"]) == ([], "lightning")


@pytest.mark.slow
def test_an_odd_number_of_ranks_and_checkpoints_on_given_storage(probe, tmp_path):
    _, report = probe("--strategy", "fsdp2,zero3", "--checkpoint-dir", "nfs", ranks=3)
    assert (not_passed(report), [*(tmp_path / "nfs").iterdir()]) == ([], [])
