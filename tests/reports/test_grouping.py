"""The text report prints a fault once, however many files repeat it."""

import json

from setups import MICRO


def configs(count, key):
    return {f"{key}-{n}.json": {MICRO: 4, "zero_optimization": {key: 2}} for n in range(count)}


def test_a_repeated_fault_is_explained_once_and_every_place_is_listed(check):
    report = check(configs(12, "stge") | configs(2, "stagee"))
    text = report.to_text()
    assert text.count("error[unknown-key]") == 3
    assert text.count("The same in 11 more places:") == text.count("The same in") == 1
    assert all(text.count(str(finding.at)) == 1 for finding in report.findings)
    assert "14 errors" in text
    assert len(json.loads(report.to_json())["findings"]) == len(report.findings)
