"""Accelerate's config file, launcher flags and plugins."""

import pytest
from setups import AUTO, accelerate
from support import found


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (accelerate("DEEPSPEED", {"deepspeed_config": {"stage": 3}}), "error unknown-key"),
        (accelerate("MULTI_GPU", {"zero_stage": 3}), "error unknown-key"),
        (accelerate("DeepSpeed"), "error invalid-value"),
        (accelerate("MULTI_GPU", {"mixed_precision": False}), "error invalid-value"),
        (
            accelerate("FSDP", {"fsdp_config": {"fsdp_version": 2}}, flags="--multi_gpu"),
            "warning section-not-in-force",
        ),
        (
            accelerate(
                "DEEPSPEED",
                {"deepspeed_config": {"gradient_accumulation_steps": 2}},
                "gradient_accumulation_steps=4",
            ),
            "error accumulation-loses-to-config",
        ),
        (accelerate("DEEPSPEED", {}, "gradient_accumulation_steps=4"), None),
        (
            accelerate("DEEPSPEED", then="accelerator.clip_grad_norm_(model.parameters(), 0.5)"),
            "warning clipping-call-has-no-effect",
        ),
        (
            accelerate("DEEPSPEED", then="accelerator.clip_grad_norm_(model.parameters(), 1.0)"),
            None,
        ),
        (accelerate("MULTI_GPU", arguments="deepspeed_plugin=__import__('a').plugin()"), None),
        (accelerate("MULTI_GPU", arguments="even_batches=False"), "error removed-key"),
    ],
)
def test_the_config_file_and_the_accelerator_arguments(check, files, expected):
    assert found(check(files)) == ([expected] if expected else [])


def test_a_plugin_in_the_code_chooses_the_engine(check):
    files = accelerate(
        "MULTI_GPU",
        arguments="deepspeed_plugin=DeepSpeedPlugin(zero_stage=1, offload_param_device='cpu')",
    )
    files["train.py"] = "from accelerate import DeepSpeedPlugin\n" + files["train.py"]
    assert found(check(files)) == ["warning parameter-offload-needs-stage-3"]


def test_the_precision_may_come_from_the_command_line_beside_a_json(check):
    sections = {"mixed_precision": "bf16", "deepspeed_config": {"deepspeed_config_file": "ds.json"}}
    assert found(check({**accelerate("DEEPSPEED", sections), "ds.json": AUTO})) == [
        "error accelerate-fields-beside-json"
    ]
    assert found(check(accelerate("DEEPSPEED", sections, flags="--mixed_precision bf16"))) == []
