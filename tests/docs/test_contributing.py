"""The rule in CONTRIBUTING.md, taken from the page and put through its steps."""

import re
import runpy

import pytest
import yaml
from support import ROOT, write

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.workspace import Workspace
from zdoctor.rules.registry import RULES

NAME = "initial-scale-ignored"


@pytest.fixture
def rule_and_evidence(tmp_path):
    blocks = re.findall(
        r"^(`\S+`.*)\n\n```\w+\n((?s:.*?))```", (ROOT / "CONTRIBUTING.md").read_text(), re.M
    )
    write(tmp_path, {path: text for line, text in blocks for path in re.findall("`(.*?)`", line)})
    [module] = tmp_path.glob("zdoctor/rules/builtin/*.py")
    rule = runpy.run_path(str(module))[NAME.replace("-", "_")]
    return rule, yaml.safe_load((tmp_path / rule.evidence / "evidence.yaml").read_text())


def test_the_rule_fires_on_bad_alone(rule_and_evidence, tmp_path):
    rule, evidence = rule_and_evidence

    def findings(side, rules):
        setups = find_setups([str(tmp_path / rule.evidence / side)], Workspace(2, None, {}))
        found = (each for setup in setups for one in rules for each in one.apply(setup))
        return [*dict.fromkeys(each for each in found if getattr(each, "severity", "") != "note")]

    [finding] = findings("bad", {rule, *(r for r in RULES.values() if r.name != NAME)})
    lines = (tmp_path / rule.evidence / "bad" / evidence["finding"]["file"]).read_text()
    assert finding.rule == NAME
    assert evidence["finding"]["line_has"] in lines.splitlines()[finding.at.line - 1]
    assert findings("good", [rule, *RULES.values()]) == []


@pytest.mark.parametrize("side", ["bad", "good"])
def test_real_deepspeed_agrees(side, rule_and_evidence, replay, tmp_path):
    rule, evidence = rule_and_evidence
    failure, output = replay(tmp_path / rule.evidence / side)
    assert failure is None
    assert evidence[side]["prints"] in output.splitlines()
