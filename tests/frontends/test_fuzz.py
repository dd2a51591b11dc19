"""Randomly corrupted copies of the rules' broken examples."""

import contextlib
import json
import os
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import ROOT, write

import zdoctor
from zdoctor.rules.registry import RULES

EXAMPLES = [ROOT / rule.evidence / "bad" for rule in RULES.values()]
REPLACEMENTS = [
    "",
    "null",
    "[]",
    "{}",
    "-1",
    "0",
    "1e999",
    '"auto"',
    "${a}",
    "$(",
    "'",
    "\\",
    "\n",
    "*",
    "x.y",
    "\0",
    "é",
]


@settings(
    derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.sampled_from(EXAMPLES), st.randoms(use_true_random=False))
def test_a_corrupted_setup_never_crashes_the_check(tmp_path_factory, example, random):
    folder = tmp_path_factory.mktemp("damaged")
    files = {
        p.name: p.read_text()
        for p in [*(ROOT / "rules").glob("*.py"), *example.iterdir()]
        if p.is_file()
    }
    name = random.choice(sorted(p.name for p in example.iterdir() if p.is_file()))
    parts = re.split(r"([\w.]+)", files[name])
    parts[random.randrange(len(parts))] = random.choice([*REPLACEMENTS, *parts])
    write(folder, {**files, name: "".join(parts).encode()})
    paths = [folder / path.name for path in example.iterdir() if path.is_file()]
    with contextlib.suppress(zdoctor.UsageError):
        report = zdoctor.check(*paths, gpus=2, effective=True)
        assert report.to_text() and json.loads(report.to_json())["schema"] == 1
        assert all(os.path.exists(finding.at.path) for finding in report.findings)
