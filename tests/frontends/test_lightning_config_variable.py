"""PL_DEEPSPEED_CONFIG_PATH, from which Lightning reads its DeepSpeed config."""

import pytest
from support import found, script


@pytest.mark.parametrize(
    ("shell", "fires"),
    [
        ("export PL_DEEPSPEED_CONFIG_PATH=ds.json\npython train.py", True),
        ("PL_DEEPSPEED_CONFIG_PATH=ds.json python train.py", True),
        ("PL_DEEPSPEED_CONFIG_PATH=ds.json\npython train.py", False),
        (
            "export PL_DEEPSPEED_CONFIG_PATH=ds.json\nunset PL_DEEPSPEED_CONFIG_PATH\n"
            "python train.py",
            False,
        ),
    ],
)
def test_the_config_variable_must_reach_the_script(check, shell, fires):
    files = {
        "run.sh": shell,
        "train.py": script("L.Trainer(strategy='deepspeed').fit(Net())"),
        "ds.json": {"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 2},
    }
    report = check(files, ignore="variable-not-exported")
    assert found(report) == ["error accumulation-in-config"] * fires
