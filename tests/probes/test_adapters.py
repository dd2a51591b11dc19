"""Probes that run through the real Lightning and Transformers Trainers."""

import pytest
from probing import failures, files_beside_logs, not_passed, notes

AUTO_VALUES = dict.fromkeys(
    ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


def the_run(report):
    [run] = report["runs"]
    return run["trainer"], run["strategy"], run["precision"]


@pytest.mark.parametrize(
    ("arguments", "strategy", "precision"),
    [
        ("strategy='ddp', precision='16-mixed', gradient_clip_val=0.5", "ddp", "fp16"),
        (
            "strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type='sharded'), "
            "gradient_clip_val=0.01, gradient_clip_algorithm='value', accumulate_grad_batches=2",
            "fsdp1",
            "fp32",
        ),
        ("strategy='fsdp'", "fsdp1", "fp32"),
        ("strategy='deepspeed_stage_3', precision='bf16-mixed'", "zero3", "bf16"),
    ],
)
def test_a_valid_lightning_setup_passes(lightning, arguments, strategy, precision):
    report = lightning(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("lightning", strategy, precision))
    assert ("the probe patched out that check" in notes(report)) == (strategy != "ddp")


def test_adam_in_pure_fp16_fails_and_the_report_says_why(lightning):
    report = lightning("strategy='ddp', precision='16-true'")
    assert "loss-falls: the loss is not finite at step 2" in not_passed(report)
    assert "Adam's squared gradients underflow" in notes(report)


def test_lightning_divides_twice_under_deepspeed_and_the_report_says_so(lightning):
    report = lightning("strategy='deepspeed', accumulate_grad_batches=2, gradient_clip_val=1")
    assert not_passed(report) == []
    assert "each divide the loss by accumulate_grad_batches" in notes(report)


@pytest.mark.parametrize(
    ("strategy", "fault", "message"),
    [
        ("ddp", "forgets-schedule", "the schedule or the loss scale was not restored: at step 22"),
        (
            "ddp",
            "forgets-optimizer",
            "diverges from the run that continued past step 20 at step 22",
        ),
        ("deepspeed_stage_2", "truncates-file", "new processes could not resume"),
    ],
)
def test_a_planted_fault_in_lightnings_round_trip(lightning, strategy, fault, message):
    report = lightning(f"strategy={strategy!r}", faults=[fault])
    assert message in failures(report["runs"][0])["checkpoint-round-trip"]["detail"]


@pytest.mark.parametrize(
    ("arguments", "strategy"),
    [
        ("gradient_accumulation_steps=2, optim='sgd', lr_scheduler_type='cosine'", "ddp"),
        ("fsdp=True, fsdp_config={'state_dict_type': 'SHARDED_STATE_DICT'}", "fsdp2"),
        ("fsdp=True, fsdp_config={'version': 1, 'cpu_offload': True}", "fsdp1"),
        (
            "gradient_accumulation_steps=2, deepspeed="
            + repr(
                {
                    **AUTO_VALUES,
                    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
                    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
                    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
                }
            ),
            "zero3",
        ),
    ],
)
def test_a_valid_transformers_setup_passes(transformers, arguments, strategy):
    report = transformers(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("transformers", strategy, "fp32"))
    assert files_beside_logs() == ["train.py"]
