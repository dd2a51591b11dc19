"""The last line of a probe's report."""

import pytest

from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult
from zdoctor.reports.probe_text import verdict


@pytest.mark.parametrize(
    ("check", "run", "expected"),
    [
        (("rules", "pass"), "pass", "PASS: 1 of 1 run passed."),
        (("rules", "pass"), "fail", "FAIL: 0 of 1 run passed, 1 failed."),
        (
            ("rules", "fail"),
            "pass",
            "FAIL: zdoctor check finds errors in the setup; 1 of 1 run passed.",
        ),
        (
            ("storage", "fail"),
            "unknown",
            'FAIL: the "storage" check failed; 0 of 1 run passed, 1 could not be checked.',
        ),
        (
            ("ops", "unknown"),
            "pass",
            'UNKNOWN: the "ops" check could not be made; 1 of 1 run passed.',
        ),
    ],
)
def test_the_verdict_begins_with_what_went_wrong(check, run, expected):
    runs = [RunResult("ddp", "fp32", "cpu", 2, [ProbeCheck("finished", run, "")])]
    assert verdict(ProbeResult(runs, "", {}, [], "", [ProbeCheck(*check, "")])) == expected
