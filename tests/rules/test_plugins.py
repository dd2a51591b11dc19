"""Rules that another package adds through an entry point."""

import json

import pytest
from support import ROOT, run, write

CURRENT_NAMES = """
    from zdoctor.plugin import Violation, assign, autofix, holds, label, matches, rule

    @rule("error", "house", fixes="unsafe")
    def stage_3_forbidden(setup):
        "Our cluster's network is too slow for ZeRO-3."
        stage = setup.zero_stage
        if holds(matches(stage, lambda number: number > 2)):
            yield Violation(
                "The job uses ZeRO-3.",
                "use stage 2.",
                labels=label(stage, "the stage"),
                autofix=autofix("set stage to 2", assign(stage.at, "stage", 2)),
            )
"""
# Existing plugins are written with these names and keywords, so they must keep working.
EARLIER_NAMES = """
    from zdoctor.plugin import Fault, assign, holds, mend, rule, spot, test

    @rule("error", "house", fixes="unsafe")
    def stage_3_forbidden(setup):
        "Our cluster's network is too slow for ZeRO-3."
        stage = setup.zero_stage
        if holds(test(stage, lambda number: number > 2)):
            yield Fault(
                "The job uses ZeRO-3.",
                "use stage 2.",
                spots=spot(stage, "the stage"),
                mend=mend("set stage to 2", assign(stage.at, "stage", 2)),
            )
"""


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
    blocks = [block.partition("```")[0] for block in page.split("```python\n")[1:]]
    [code] = [block for block in blocks if "def stage_3_forbidden" in block]
    where = install_plugin(tmp_path, code)
    done = run("check", "ds.json", **where)
    assert (done.returncode, "error[stage-3-forbidden]" in done.stdout) == (1, True)
    assert run("check", "ds.json", "--ignore", "stage-3-forbidden", **where).returncode == 0
    assert "stage-3-forbidden" in run("rules", **where).stdout
    assert "the plugin house" in run("explain", "stage-3-forbidden", **where).stdout


@pytest.mark.parametrize(
    ("code", "cause"), [("1 / 0", "cannot be loaded"), ("", "is neither a rule")]
)
def test_a_broken_plugin_is_a_usage_error(code, cause, tmp_path):
    done = run("check", "ds.json", **install_plugin(tmp_path, code))
    assert (done.returncode, f"the rule plugin house {cause}" in done.stderr) == (2, True)


@pytest.mark.parametrize("code", [CURRENT_NAMES, EARLIER_NAMES], ids=["current", "earlier"])
def test_a_plugin_reports_and_fixes_with_the_current_and_the_earlier_names(code, tmp_path):
    where = install_plugin(tmp_path, code)
    done = run("check", "ds.json", **where)
    assert done.returncode == 1
    assert "ds.json:3:3: error[stage-3-forbidden]" in done.stdout
    assert "The job uses ZeRO-3." in done.stdout
    assert run("check", "ds.json", "--fix", "--unsafe-fixes", **where).returncode == 0
    assert json.loads((tmp_path / "ds.json").read_text()) == {"zero_optimization": {"stage": 2}}


def test_a_plugin_cannot_reuse_the_name_of_a_builtin_rule(tmp_path):
    code = CURRENT_NAMES.replace("stage_3_forbidden", "unknown_key")
    done = run("check", "ds.json", **install_plugin(tmp_path, code))
    assert done.returncode == 2
    assert "the rule plugin house adds a rule named unknown-key" in done.stderr
