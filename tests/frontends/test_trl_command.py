"""The model that the `trl` command builds from its flags."""

import pytest
from fine_tunes import LLAMA


@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [
        ("sft", "--use_peft --load_in_4bit --eval_strategy steps", []),
        ("sft", "--use_peft --lora_target_modules c_attn c_fc", ["target-modules-not-found"]),
        ("sft", "--load_in_4bit", ["quantized-model-without-adapter"]),
        ("dpo", "--use_peft --sync_ref_model", ["trl-arguments-conflict"]),
        ("grpo", "--num_generations 1", ["trl-arguments-conflict"]),
    ],
)
def test_the_trl_command(check, command, flags, expected):
    launch = f"trl {command} --model_name_or_path base --dataset_name x --output_dir out {flags}"
    report = check({"run.sh": launch, "base/config.json": LLAMA}, "run.sh")
    assert [each.rule for each in report.findings] == expected
