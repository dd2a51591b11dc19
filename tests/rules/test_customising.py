"""Silencing a rule, adding one through an entry point, and `zdoctor explain`."""

import json

import pytest
from setups import AUTO, trainer
from support import ROOT, found, run, write

import zdoctor
from zdoctor.rules.pages import page_of
from zdoctor.rules.registry import RULES

FAULT = ["error fsdp-norm-clipping"]
CONFIG = "trainer:\n  strategy: fsdp{}\n{}  gradient_clip_val: 1{}\n"
IGNORE = "# zdoctor: ignore[fsdp-norm-clipping]"


@pytest.mark.parametrize(
    ("related", "above", "own", "expected"),
    [
        ("", "", f" {IGNORE}", []),
        ("", f"  {IGNORE}\n", "", []),
        (f" {IGNORE}", "", "", []),
        ("", "", " # zdoctor: ignore", []),
        ("", "", " # zdoctor: ignore[unknown-key, fsdp-norm-clipping] we clip by hand", []),
        ("", "", " # zdoctor: ignore[unknown-key]", FAULT),
        ("", f"  max_steps: 1 {IGNORE}\n", "", FAULT),
    ],
)
def test_a_comment_silences_the_finding_at_its_line(check, related, above, own, expected):
    report = check({"config.yaml": CONFIG.format(related, above, own)})
    assert found(report) == expected
    assert len(report.silenced) == 1 - len(expected)
    assert ("1 finding silenced" in report.to_text()) == (not expected)


def test_a_comment_goes_above_a_command_of_several_lines(check):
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
def test_the_project_file_silences_rules(check, table, paths):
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
def test_a_faulty_project_file_is_named(check, table, message):
    with pytest.raises(zdoctor.UsageError, match=rf"^pyproject\.toml.*{message}"):
        check(
            {"config.yaml": "trainer: {devices: 1}", "pyproject.toml": f"[tool.zdoctor]\n{table}"}
        )


def install_plugin(folder, code):
    write(
        folder / "site",
        {
            "house_rules.py": code,
            "house_rules-1.0.dist-info/METADATA": "Name: house-rules\nVersion: 1.0",
            "house_rules-1.0.dist-info/entry_points.txt": "[zdoctor.rules]\nhouse = house_rules",
        },
    )
    write(folder, {"ds.json": {"zero_optimization": {"stage": 3}}})
    return {"cwd": folder, "env": {"PYTHONPATH": str(folder / "site")}}


def test_the_plugin_in_the_docs_adds_its_rule_everywhere(tmp_path):
    page = (ROOT / "docs" / "library.md").read_text()
    where = install_plugin(tmp_path, page.split("```python\n")[-1].partition("```")[0])
    done = run("check", "ds.json", **where)
    assert (done.returncode, "error[stage-3-forbidden]" in done.stdout) == (1, True)
    assert run("check", "ds.json", "--ignore", "stage-3-forbidden", **where).returncode == 0
    assert "stage-3-forbidden" in run("rules", **where).stdout
    assert "the plugin house" in run("explain", "stage-3-forbidden", **where).stdout


@pytest.mark.parametrize(
    ("code", "cause"), [("1 / 0", "cannot be loaded"), ("", "is neither a rule")]
)
def test_a_broken_plugin_is_named(code, cause, tmp_path):
    done = run("check", "ds.json", **install_plugin(tmp_path, code))
    assert (done.returncode, f"the rule plugin house {cause}" in done.stderr) == (2, True)


def test_explain_shows_the_cause_the_example_the_evidence_and_the_releases():
    text = run("explain", "warmup-of-no-steps").stdout
    for part in (
        '-     "params": {"warmup_num_steps": 0}',
        "must be a positive",
        "0.19.3 and later",
    ):
        assert part in " ".join(text.split("\n"))
    [page] = json.loads(run("explain", "warmup-of-no-steps", "--format=json").stdout)["rules"]
    assert page["evidence"] == "rules/deepspeed/warmup-of-no-steps"
    assert "did you mean unknown-key?" in run("explain", "unknown-keys").stderr


def test_every_rule_has_a_page_of_its_own():
    pages = [page_of(rule) for rule in RULES.values()]
    assert all(page.summary and page.example and page.proof and page.fix for page in pages)
    assert len({page.summary for page in pages}) == len(pages) >= 100
