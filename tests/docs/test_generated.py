"""What is generated or recorded must still be true. `make generate` rewrites the files."""

import json
import re
import runpy

import jsonschema
import pytest
from support import ROOT, run

RECORDS = sorted({*ROOT.glob("reports/**/*.json")} - {*ROOT.glob("reports/*.schema.json")})


@pytest.mark.parametrize(
    "script",
    [
        "dump_facts.py",
        "dump_architectures.py",
        pytest.param("dump_decoders.py", marks=pytest.mark.slow),
        "write_rule_reference.py",
        "write_setup_reference.py",
        "write_config_schema.py",
    ],
)
def test_generated_files_are_current(script):
    for path, text in runpy.run_path(str(ROOT / "scripts" / script))["render"]().items():
        assert path.read_text() == text


def test_the_readme_shows_real_output():
    readme = (ROOT / "README.md").read_text()
    command, shown = re.search(r"\$ zdoctor (check .*?)\n(.*?)```", readme, re.DOTALL).groups()
    # The README leaves out the summary, whose count of rules would change with every new rule.
    findings, _, _ = run(*command.split(), cwd=ROOT).stdout.rpartition("\n\n")
    assert shown == findings + "\n"


def test_the_manual_shows_a_real_estimate():
    page = (ROOT / "docs/estimate.md").read_text()
    command, shown = re.search(r"\$ zdoctor (estimate .*?)\n(.*?)```", page, re.DOTALL).groups()
    printed = run(*command.split(), cwd=ROOT).stdout
    assert all(part in printed for part in shown.split("...\n"))


def test_the_manual_shows_real_effective_settings():
    [shown] = re.findall(r"```\n(Effective.*?)```", (ROOT / "docs/check.md").read_text(), re.DOTALL)
    assert shown in run("check", ".", "--effective", cwd=ROOT / "benchmarks/three-files").stdout


@pytest.mark.parametrize("path", RECORDS, ids=lambda p: f"{p.parent.name}/{p.name}")
def test_recorded_reports_fit_the_schema(path):
    schema = json.loads((ROOT / "reports" / "probe.schema.json").read_text())
    jsonschema.validate(json.loads(path.read_text()), schema)
