"""Silencing findings with a comment or in pyproject.toml."""

import pytest
from setups import AUTO, trainer
from support import found

import zdoctor

REPORTED = ["error fsdp-norm-clipping"]
CONFIG = "trainer:\n  strategy: fsdp{}\n{}  gradient_clip_val: 1{}\n"
IGNORE = "# zdoctor: ignore[fsdp-norm-clipping]"


@pytest.mark.parametrize(
    ("related", "above", "inline", "expected"),
    [
        ("", "", f" {IGNORE}", []),
        ("", f"  {IGNORE}\n", "", []),
        (f" {IGNORE}", "", "", []),
        ("", "", " # zdoctor: ignore", []),
        ("", "", " # zdoctor: ignore[unknown-key, fsdp-norm-clipping] we clip by hand", []),
        ("", "", " # zdoctor: ignore[unknown-key]", REPORTED),
        ("", f"  max_steps: 1 {IGNORE}\n", "", REPORTED),
    ],
)
def test_a_comment_silences_the_finding_at_its_line(check, related, above, inline, expected):
    report = check({"config.yaml": CONFIG.format(related, above, inline)})
    assert found(report) == expected
    assert len(report.silenced) == 1 - len(expected)
    assert ("1 finding silenced" in report.to_text()) == (not expected)


def test_a_comment_goes_above_a_multiline_command(check):
    files = trainer(AUTO) | {
        "run.sh": "# zdoctor: ignore\ndeepspeed \\\n --include a:0 --num_gpus 1 train.py"
    }
    assert [finding.rule for finding in check(files).silenced] == ["include-with-count"]


@pytest.mark.parametrize(
    ("table", "paths"),
    [
        ('ignore = ["fsdp-norm-clipping"]', []),
        ('per-file-ignores = {"old/*" = ["fsdp-norm-clipping"]}', ["new/config.yaml"]),
    ],
)
def test_pyproject_toml_silences_rules(check, table, paths):
    config = CONFIG.format("", "", "")
    report = check(
        {
            "old/config.yaml": config,
            "new/config.yaml": config,
            "pyproject.toml": f"[tool.zdoctor]\n{table}",
        }
    )
    assert [finding.at.path for finding in report.findings] == paths


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('ignore = ["fsdp-norm-cliping"]', "did you mean fsdp-norm-clipping?"),
        ("ignores = []", "did you mean ignore?"),
        ('ignore = "unknown-key"', "takes lists of rule names"),
        ("ignore = [", "is not valid TOML"),
    ],
)
def test_an_invalid_pyproject_toml_is_a_usage_error(check, table, message):
    with pytest.raises(zdoctor.UsageError, match=rf"^pyproject\.toml.*{message}"):
        check(
            {"config.yaml": "trainer: {devices: 1}", "pyproject.toml": f"[tool.zdoctor]\n{table}"}
        )
