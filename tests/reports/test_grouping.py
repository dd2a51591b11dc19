"""The text report prints a fault once, however many files repeat it."""

import json
from dataclasses import replace

from setups import MICRO

from zdoctor.model.findings import Unchecked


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


def test_a_reason_for_not_checking_is_given_once_with_every_place(check):
    report = check(configs(1, "stage"))
    gaps = [Unchecked(f"{n}.sh", f"line {n}: the command was not followed") for n in (1, 2, 3)]
    text = " ".join(replace(report, unchecked=gaps).to_text().split())
    assert "1.sh: line 1: the command was not followed. The same in 2.sh:2, 3.sh:3" in text
    assert "but 3 parts could not be checked" in text
