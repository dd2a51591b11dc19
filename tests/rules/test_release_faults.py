"""Rules for faults that only some releases of DeepSpeed and Accelerate have."""

import pytest
from support import found

OFFLOAD = """
    import deepspeed, torch
    config = {{
        "train_batch_size": {batch}, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1,
        "optimizer": {{"type": "AdamW", "params": {{"lr": 0.01}}}},
        "zero_optimization": {{"stage": {stage}, "offload_optimizer": {{"device": "cpu"}}}},
    }}
    net = torch.nn.Linear(2, 2)
    deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
"""


@pytest.mark.parametrize(
    ("release", "stage", "batch", "is_reported"),
    [
        ("0.15.2", 2, 12, True),
        ("0.18.9", 2, 12, True),
        ("0.15.1", 2, 12, False),
        ("0.19.0", 2, 12, False),
        ("0.16.7", 2, 8, False),
        ("0.16.7", 3, 12, False),
    ],
)
def test_offload_drops_micro_batches(release, stage, batch, is_reported, check):
    code = OFFLOAD.format(stage=stage, batch=batch)
    report = check({"train.py": code}, gpus=2, target=f"deepspeed=={release}")
    assert found(report) == ["error offload-drops-micro-batches"] * is_reported


@pytest.mark.parametrize(
    ("release", "version", "ending", "is_reported"),
    [
        ("1.12.0", 2, "job.load_state('last')", True),
        ("1.13.0", 2, "job.load_state('last')", False),
        ("1.6.0", 1, "job.load_state('last')", False),
        ("1.7.0", 1, "job.load_state('last')", True),
        ("1.13.0", 1, "job.save_state('last')", False),
    ],
)
def test_sharded_resume_drops_optimizer(release, version, ending, is_reported, check):
    code = f"""
        import accelerate, torch
        job, net = accelerate.Accelerator(), torch.nn.Linear(2, 2)
        net, optimizer = job.prepare(net, torch.optim.AdamW(net.parameters()))
        {ending}
    """
    launch = (
        f"accelerate launch --use_fsdp --num_processes 2 --fsdp_version {version} "
        "--fsdp_state_dict_type SHARDED_STATE_DICT train.py"
    )
    report = check({"train.py": code, "run.sh": launch}, target=f"accelerate=={release}")
    assert ("error sharded-resume-drops-optimizer" in found(report)) == is_reported
