"""`zdoctor rules`."""

import json

from support import ROOT, run

from zdoctor.rules.registry import RULES


def test_rules_lists_every_rule_with_its_evidence():
    listed = json.loads(run("rules", "--format", "json").stdout)["rules"]
    assert [rule["name"] for rule in listed] == list(RULES)
    assert all((ROOT / rule["evidence"] / "bad").is_dir() for rule in listed)
    assert len(run("rules").stdout.splitlines()) == len(RULES)
