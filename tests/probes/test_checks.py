"""Each per-run check detects the fault that it exists for."""

import pytest
from probing import failures, notes, statuses
from support import write


@pytest.mark.parametrize(("lr", "expected"), [(0, "fail"), (2e-5, "unknown")])
def test_a_low_learning_rate_is_distinguished_from_no_training(probe, tmp_path, lr, expected):
    (tmp_path / "job.yaml").write_text(f"zdoctor: 1\noptimizer: {{lr: {lr}, warmup_steps: 900}}")
    _, report = probe("job.yaml")
    assert statuses(report["runs"][0]) == f"pass {expected} pass pass"
    assert "the unsharded run is also flat" in report["runs"][0]["checks"][1]["detail"]


@pytest.mark.parametrize(
    ("fault", "strategy", "expected", "detail", "ranks"),
    [
        (
            "no-gradient-sync",
            "ddp",
            "pass pass fail fail",
            "diverges from the unsharded run at step 2",
            [],
        ),
        ("clips-each-shard", "fsdp1", "pass pass fail pass", "diverges from the unsharded run", []),
        (
            "never-updates",
            "ddp",
            "pass fail fail pass",
            "peaked at 0 times the configured value",
            [],
        ),
        ("drops-gradients", "ddp", "pass fail fail pass", "26 of 27 parameters never changed", []),
        (
            "doubles-the-rate",
            "ddp",
            "pass pass fail pass",
            "peaked at 2 times the configured value",
            [],
        ),
        ("forgets-optimizer", "fsdp2", "pass pass pass fail", "past step 20 at step 22", []),
        ("forgets-optimizer", "zero2", "pass pass pass fail", "past step 20 at step 22", []),
        ("truncates-shard", "fsdp2", "pass pass pass fail", "has 10 bytes", []),
        ("disk-full", "ddp", "fail unknown unknown fail", "during saving", [0, 1]),
        ("nan-loss", "fsdp2", "fail fail unknown unknown", "nan at step 5 on rank 1", [1]),
    ],
)
def test_a_planted_fault_fails_its_check(probe, fault, strategy, expected, detail, ranks):
    code, report = probe("--strategy", strategy, faults=[fault])
    [result] = report["runs"]
    assert (code, report["status"], statuses(result)) == (1, "fail", expected)
    first = next(check for check in result["checks"] if check["status"] == "fail")
    assert detail in first["detail"]
    assert first["ranks"] == ranks


def test_faults_that_the_loss_curve_hides(probe, tmp_path):
    """Each fault affects one engine. Adam hides a gradient that is too large from the loss."""
    faults = ["sums-gradients", "one-replica-drifts", "merges-wrongly"]
    (tmp_path / "job.yaml").write_text("zdoctor: 1\noptimizer: {clip_norm: 0, eps: 1e-16}")
    code, report = probe(
        "job.yaml", "--strategy", "fsdp2,ddp,zero1", "--checkpoint-dir", "nfs", faults=faults
    )
    scaled, drifted, merged = map(failures, report["runs"])
    assert (code, [*scaled], [*drifted], [*merged]) == (
        1,
        ["gradient-norm"],
        ["replicas-agree"],
        ["checkpoint-portable"],
    )
    assert "2.000 times the unsharded run's" in scaled["gradient-norm"]["detail"]
    assert "merged into one file" in merged["checkpoint-portable"]["detail"]
    assert len(list(tmp_path.glob("nfs/*/*/checkpoints/step-00000020"))) == 3


@pytest.mark.parametrize(
    ("scale", "expected", "message"),
    [
        ({"initial_scale_power": 26}, "pass", "loss-scale overflow skipped"),
        (
            {"loss_scale": 2**32},
            "fail",
            "skipped 30 of 30 steps; no parameter changed; see the rule",
        ),
    ],
)
def test_skipped_steps_fail_only_if_they_keep_the_loss_flat(
    probe, tmp_path, scale, expected, message
):
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 2}}
    write(tmp_path, {"ds.json": {**config, "fp16": {"enabled": True, **scale}}})
    _, report = probe("ds.json")
    assert statuses(report["runs"][0]) == f"pass {expected} pass pass"
    assert message in report["runs"][0]["checks"][1]["detail"]
    assert "Warning: under zero2, loss-scale overflow" in notes(report)
