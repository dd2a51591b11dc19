"""`--effective`: the value that takes effect, where it was set, and what it overrode."""

import json

import jsonschema
import pytest
from setups import AUTO, MICRO, accelerate, lightning, plain, trainer, zero
from support import ROOT, run, write

import zdoctor
from zdoctor.rules.registry import RULES

CONFIG = {
    **zero(3),
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Lamb", "params": {"lr": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}},
}
OVERRIDDEN = {
    **lightning(
        "strategy=DeepSpeedStrategy(stage=1, config='ds.json'), devices=4, num_nodes=2, "
        "accumulate_grad_batches=3, gradient_clip_val=2.0, precision='bf16-mixed'"
    ),
    "ds.json": CONFIG,
}


def values(report):
    [job] = report.effective
    return {name: getattr(value, "value", None) for name, value in job.values.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (OVERRIDDEN, [8, 4, 3, 96, "bf16", "Lamb", 0.2, "WarmupLR", "norm 0.5", "ZeRO-3"]),
        (lightning("devices=2"), [2, 4, 1, 8, "fp32", "AdamW", 0.01, "none", "off", "none (DDP)"]),
        (
            trainer(AUTO, "gradient_accumulation_steps=2"),
            [2, 8, 2, 32, "fp32", "adamw_torch_fused", 5e-5, "linear", "norm 1", "ZeRO-2"],
        ),
        (
            accelerate("FSDP", {"mixed_precision": "bf16"}),
            [2, 4, 1, 8, "bf16", "AdamW", 1e-3, None, "off", "FSDP1, FULL_SHARD"],
        ),
        (
            {"ds.json": {"train_batch_size": 64, MICRO: 4}},
            [None, 4, None, 64, "fp32", None, None, None, "norm 1", "ZeRO-0"],
        ),
    ],
)
def test_each_framework_has_its_own_precedence(check, files, expected):
    assert list(values(check(files, effective=True)).values()) == expected


def test_the_accumulation_is_worked_out_as_deepspeed_does(check):
    files = plain({"train_batch_size": 64}, "AdamW(net.parameters())")
    assert values(check(files, gpus=2, effective=True))["accumulation"] == 8


def test_the_default_clipping_depends_on_the_version(check):
    report = check(
        plain(CONFIG | {"gradient_clipping": None}), target="deepspeed==0.19.2", effective=True
    )
    assert values(report)["clipping"] == "off"


def test_a_later_layer_names_what_it_overrode(check):
    files = {
        "a.yaml": "trainer: {precision: 32-true}",
        "b.yaml": "trainer: {precision: 16-mixed}",
        "run.sh": "python cli.py fit -c a.yaml -c b.yaml --trainer.precision bf16-true",
        "cli.py": "from lightning.pytorch.cli import LightningCLI\nLightningCLI()",
    }
    precision = check(files, effective=True).effective[0].values["precision"]
    assert [(each.value, each.at.path) for each in (precision, *precision.lost)] == [
        ("bf16-true", "run.sh"),
        ("16-mixed", "b.yaml"),
        ("32-true", "a.yaml"),
    ]


def test_both_formats_show_the_source_and_what_it_overrides(tmp_path):
    write(tmp_path, OVERRIDDEN)
    text = run("check", ".", "--effective", cwd=tmp_path).stdout
    [line] = [
        " ".join(line.split()) for line in text.splitlines() if line.startswith("  learning rate")
    ]
    assert (
        line
        == "learning rate 0.2 ds.json:15; overrides 0.1 at ds.json:9; overrides 0.01 at train.py:17"
    )
    document = json.loads(run("check", ".", "--effective", "--format=json", cwd=tmp_path).stdout)
    jsonschema.validate(document, json.loads((ROOT / "reports" / "check.schema.json").read_text()))
    sharding = document["effective"][0]["settings"]["sharding"]
    assert (sharding["path"], sharding["line"], sharding["overrode"][0]["value"]) == (
        "ds.json",
        3,
        "ZeRO-1",
    )


def test_every_example_of_the_rules_has_its_settings():
    report = zdoctor.check(
        *(ROOT / rule.evidence / "bad" for rule in RULES.values()), effective=True
    )
    assert len(json.loads(report.to_json())["effective"]) > len(RULES) * 0.9
    assert "Absent" not in report.to_text()
