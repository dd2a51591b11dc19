"""A failed check names the rules that may explain it."""

from probing import failures
from support import ROOT


def test_a_failure_names_its_rule(probe):
    code, report = probe(ROOT / "examples" / "broken" / "fsdp.yaml", "--precision", "fp32")
    finished = failures(report["runs"][0])["finished"]
    assert (code, finished["rules"]) == (1, ["fsdp-norm-clipping"])
    assert failures(report)["rules"]["detail"].startswith("fsdp-norm-clipping at ")


def test_a_flat_loss_names_the_learning_rate_and_its_rule(probe):
    _, report = probe(ROOT / "examples" / "broken" / "train_deepspeed.py", "--precision", "fp32")
    flat = failures(report["runs"][0])["loss-falls"]
    assert "the learning rate peaked at 0.0001 times the configured value" in flat["detail"]
    assert flat["rules"] == ["config-scheduler-overrides-lr"]
